"""Lists of names, as users give them."""

import os
from collections.abc import Sequence
from typing import Any


def listed(given: Any) -> list[Any]:
    """From one value, a list, or names joined by commas. A file's own name may hold a comma."""
    items: list[Any] = []
    for item in given if isinstance(given, Sequence) and not isinstance(given, str) else [given]:
        if isinstance(item, str) and not any(map(os.path.exists, (item, item.partition("=")[2]))):
            items += filter(None, map(str.strip, item.split(",")))
        elif item is not None:
            items.append(item)
    return [item for index, item in enumerate(items) if item not in items[:index]]
