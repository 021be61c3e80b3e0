"""Names in a benchmark's `class_order` and `domain_order`."""

import unicodedata
from collections.abc import Sequence
from typing import Any

from clbench.errors import unknown_name
from clbench.progress import quiet


def labels_named(order: Sequence[Any], dataset: str, kind: str = "class") -> list[Any]:
    """A list of nothing but numbers holds labels, also where the command line gives them as text.

    Domains that are named by numbers, such as years, go by their names.
    """
    numbers = all(str(item).strip().isdecimal() for item in order)
    if numbers and kind == "class":
        return list(order)
    from clbench.data.locate import class_names_of, domains_of

    # The run reads the data again, and reports on it then.
    with quiet():
        names = (domains_of if kind == "domain" else class_names_of)(dataset)
    labels = {_plain(name): label for label, name in enumerate(names)}
    labels |= {name: label for label, name in enumerate(names)}

    if numbers and not all(item in labels for item in order):
        return list(order)

    def label(name: str) -> int:
        if (found := labels.get(name, labels.get(_plain(name)))) is None:
            raise unknown_name(kind, name, names, f"Mend {kind}_order.")
        return found

    return [label(item) if isinstance(item, str) else item for item in order]


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().replace("_", " ").strip()
