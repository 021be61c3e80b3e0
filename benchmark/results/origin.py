"""Where a result came from, and how far it has been checked. No result file can claim this for itself."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

PLUGIN_FILE = "method.py"
"""Within an entry."""

RETRAINED = "its stage was trained again"

Trust = Literal["self-reported", "rescored", "rerun"]


@dataclass(frozen=True)
class Origin:
    entry: str = ""
    """The submission that holds it; empty for a local run."""
    trust: Trust = "self-reported"
    unpinned: bool = False
    """Its benchmark pins no labels, so rescoring took the entry's own on trust."""
    shipped: bool = False
    """One of the maintainers' scratch runs, which come with the package."""
    superseded: str = ""
    """What has changed since it ran, such as the version of its method."""
    folder: Path | None = field(default=None, compare=False)
    """Where its predictions lie."""


@dataclass(frozen=True)
class Notice:
    """Says what a site leaves out, and why."""

    text: str
    subjects: frozenset[str] = frozenset()
    """The benchmarks and methods whose pages lack something because of it."""
