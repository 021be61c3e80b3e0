"""A table of text, from which the terminal, the pages and the exports all draw."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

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
    is_aside: bool = False
    """A reference, or a row that is not ranked."""
    is_bound: bool = False
    """Bounds stand apart, below all other rows."""
    pick: str = ""
    """The name of its curves, if a visitor can tick it."""


@dataclass(frozen=True)
class Table:
    name: str
    columns: Sequence[str]
    rows: Sequence[Row]
    text_columns: frozenset[str]
    caption: str = ""
    groups: Sequence[str] = ()
    """For each column, the heading that it shares with its neighbours. Its name then starts with that."""
    footnote: str = ""
    """What its signs mean. Unlike a caption, it belongs within the table."""
    meanings: Mapping[str, str] = field(default_factory=dict)
    """Of the headings that terms.toml lacks, or that mean something else here."""

    @classmethod
    def of(
        cls, name: str, rows: Iterable[Mapping[str, str | Cell]], text_columns: Iterable[str], **options: Any
    ) -> "Table":
        cells = [
            {key: cell if isinstance(cell, Cell) else Cell(cell) for key, cell in row.items()} for row in rows
        ]
        columns = list(cells[0]) if cells else []
        return cls(
            name,
            columns,
            [Row([row[key] for key in columns]) for row in cells],
            frozenset(text_columns),
            **options,
        )

    def texts(self) -> list[list[str]]:
        return [[cell.text for cell in row.cells] for row in self.rows]

    def without(self, *columns: str) -> "Table":
        kept = [place for place, column in enumerate(self.columns) if column not in columns]
        rows = [replace(row, cells=[row.cells[place] for place in kept]) for row in self.rows]
        return replace(self, columns=[self.columns[place] for place in kept], rows=rows, groups=())


def tables_in(content: object) -> Iterator[Table]:
    if isinstance(content, Table):
        yield content
    elif isinstance(content, dict | list):
        for item in content.values() if isinstance(content, dict) else content:
            yield from tables_in(item)


def slug(text: str) -> str:
    """Safe as a file name on any system, and different for different texts."""
    plain = re.sub(r"[^a-z0-9_+.-]+|\.{2,}", "-", text.lower()).strip("-.")[:80]
    return plain if plain == text else f"{plain}-{fingerprint(text)[:6]}"


def page_of(kind: str, name: str) -> str:
    return f"{kind}-{slug(name)}.html"
