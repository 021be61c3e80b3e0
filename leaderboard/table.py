"""A table of text, from which the terminal, the pages and the exports all draw."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from clbench.files import fingerprint

GAP = "-"


@dataclass(frozen=True)
class Cell:
    text: str
    value: float | None = None
    """What it sorts by, where its text does not start with that number."""
    page: str = ""
    is_best: bool = False


@dataclass(frozen=True)
class Row:
    cells: Sequence[Cell]
    replays: bool | None = None
    """For the filter. None is always shown."""
    is_aside: bool = False
    """A reference, or a row that is not ranked."""


@dataclass(frozen=True)
class Table:
    name: str
    columns: Sequence[str]
    rows: Sequence[Row]
    text_columns: frozenset[str]
    caption: str = ""
    groups: Sequence[str] = ()
    """For each column, the heading that it shares with its neighbours. Its name then starts with that."""

    @classmethod
    def of(cls, name: str, rows: Iterable[Mapping[str, str]], text_columns: Iterable[str]) -> "Table":
        rows = list(rows)
        columns = list(rows[0]) if rows else []
        return cls(
            name, columns, [Row([Cell(row[key]) for key in columns]) for row in rows], frozenset(text_columns)
        )

    def texts(self) -> list[list[str]]:
        return [[cell.text for cell in row.cells] for row in self.rows]

    def without(self, *columns: str) -> "Table":
        kept = [place for place, column in enumerate(self.columns) if column not in columns]
        rows = [Row([row.cells[place] for place in kept], row.replays, row.is_aside) for row in self.rows]
        return Table(self.name, [self.columns[place] for place in kept], rows, self.text_columns)


def slug(text: str) -> str:
    """Safe as a file name on any system, and different for different texts."""
    plain = re.sub(r"[^a-z0-9_+.-]+|\.{2,}", "-", text.lower()).strip("-.")[:80]
    return plain if plain == text else f"{plain}-{fingerprint(text)[:6]}"


def page_of(kind: str, name: str) -> str:
    return f"{kind}-{slug(name)}.html"
