"""What there is to know about a built-in data set: its layouts, its archives and where to get it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from clbench.data.archives import Bundle
from clbench.data.catalog import DATASETS
from clbench.data.classes import ClassList
from clbench.data.dataset import Dataset, SplitName
from clbench.data.splits import Split

# As far up as the Hub's cache puts the name: <name>/snapshots/<revision>/data.
NAMING_LEVELS = 4

Layout = Callable[["Source", Path], Dataset | None]
"""Returns None if the folder holds something else, and raises InputError if it is a broken copy."""


class Remote(Protocol):
    @property
    def origin(self) -> str: ...

    def fetch(self, folder: Path) -> None:
        """Fill `folder` with a copy in one of the source's layouts, or raise MissingError."""


@dataclass(frozen=True)
class Source:
    name: str
    classes: ClassList
    folder_pattern: str
    """Matches folder names (in lower case, letters and digits only) that suggest this data set."""
    layouts: Sequence[Layout]
    bundles: Sequence[Bundle]
    remotes: Sequence[Remote]
    """In the order in which they are tried."""
    by_hand: str
    """How to get the data set without clbench. `{folder}` stands for where it goes."""
    check_split: Callable[[Dataset], str | None] | None = None
    download_folder: str = ""
    """If not the data set's name."""
    custom_remotes: Sequence[Remote] = ()
    """Copies that are known to make runs custom. They are tried last, and only on request."""

    def is_named_by(self, folder: Path) -> bool:
        """Whether the path suggests this data set. It decides only where the content cannot."""
        return any(re.search(self.folder_pattern, plain_name(part)) for part in folder.parts[-NAMING_LEVELS:])

    def match_classes(self, names: Sequence[str], where: Path) -> dict[str, int] | None:
        return self.classes.match(names, where, numbers=self.is_named_by(where))

    def found(self, layout: str, folder: Path, splits: Mapping[SplitName, Split]) -> Dataset:
        info, location = DATASETS[self.name], f"{layout} in {folder}"
        return Dataset(
            self.name,
            location,
            self.classes.names,
            splits,
            self.check_split,
            streamed=info.streamed,
            domains=info.domains,
        )


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
