"""A table, from which the terminal, the pages and the exports all draw, and its file formats."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple

from clbench.files import fingerprint

GAP = "-"

_NUMBER = re.compile(r"[+-]?\d[\d.,]*(e[+-]?\d+)?%?")
_SEVERAL_NUMBERS = re.compile(
    r"(?P<value>[+-]?[\d.]+%?)( ± (?P<margin>[\d.]+))?"
    r"( \(((?P<low>[+-][\d.]+) to (?P<high>[+-][\d.]+)|(?P<accuracy>[\d.]+))\))?"
)
_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After a line's end, these would be read as its arguments.
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "“": "``",
    "”": "''",
}
_LETTERS_THAT_LATEX_HAS = set("àáâãäåæçèéêëìíîïñòóôõöøùúûüýÿßšžčłœ")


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


class Parts(NamedTuple):
    """An export with one item for each row, so that a page can put them in the order on the screen."""

    head: str
    rows: list[str]
    foot: str = ""

    def joined(self) -> str:
        return "".join([self.head, *self.rows, self.foot])


def as_csv(table: Table) -> str:
    return _csv_parts(table).joined()


def as_markdown(table: Table) -> str:
    return _markdown_parts(table).joined()


def as_latex(table: Table) -> str:
    """A tabular for the booktabs package, within a table if it has a caption."""
    return _latex_parts(table).joined()


def for_file(text: str, format: str) -> str:
    """Excel takes a CSV file for UTF-8 only after a byte order mark."""
    return "\ufeff" * (format == "csv" and not text.isascii()) + text


def _csv_parts(table: Table) -> Parts:
    def line(cells: Sequence[str]) -> str:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerow(map(_not_a_formula, cells))
        return text.getvalue()

    columns: list[list[str]] = []
    for title, *texts in zip(table.columns, *table.texts(), strict=True):
        columns += [[title, *texts]] if title in table.text_columns else _as_numbers(title, texts)
    head, *rows = map(line, zip(*columns, strict=True)) if columns else ["\n"]
    return Parts(head, rows)


def _as_numbers(title: str, texts: Sequence[str]) -> list[list[str]]:
    """A spreadsheet takes "-1.5 ± 0.2" for a broken formula, so each number gets a column of its own."""
    # Where the comma marks decimals, 1,000 would be one.
    texts = [text.replace(",", "") if _NUMBER.fullmatch(text) else text for text in texts]
    matches = [_SEVERAL_NUMBERS.fullmatch(text) for text in texts]
    columns = [
        [
            title,
            *(
                match["value"] if match else text * (text != GAP)
                for match, text in zip(matches, texts, strict=True)
            ),
        ]
    ]
    for part in ("margin", "low", "high", "accuracy"):
        if any(found := [(match and match[part]) or "" for match in matches]):
            columns.append([f"{title} {part}", *found])
    return columns


def _not_a_formula(text: str) -> str:
    text = _one_line(text)
    return (
        f"'{text}"
        if text.startswith(("=", "+", "-", "@")) and not (text == GAP or _NUMBER.fullmatch(text))
        else text
    )


def _markdown_parts(table: Table) -> Parts:
    def line(cells: list[str]) -> str:
        return f"| {' | '.join(cells)} |\n"

    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", _one_line(text))

    body = [
        [f"**{escaped(cell.text)}**" if cell.is_best else escaped(cell.text) for cell in row.cells]
        for row in table.rows
    ]
    rule = [":--" if column in table.text_columns else "--:" for column in table.columns]
    notes = "".join(f"\n{escaped(note)}\n" for note in (table.caption, table.footnote) if note)
    return Parts(line([*map(escaped, table.columns)]) + line(rule), list(map(line, body)), notes)


def _latex_parts(table: Table) -> Parts:
    def cell_of(cell: Cell, column: str) -> str:
        text = "--" if cell.text == GAP else _latex(cell.text)
        text = text if column in table.text_columns else re.sub(r"(?<![\w.])-(?=\d)", "$-$", text)
        return rf"\textbf{{{text}}}" if cell.is_best else text

    groups = table.groups or [""] * len(table.columns)
    titles = [_latex(column.removeprefix(group)) for column, group in zip(table.columns, groups, strict=True)]
    header, *body = (
        " & ".join(cells) + " \\\\\n"
        for cells in [titles, *(list(map(cell_of, row.cells, table.columns)) for row in table.rows)]
    )
    alignment = "".join("l" if column in table.text_columns else "r" for column in table.columns) or "l"
    head = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", *_group_lines(groups), header + r"\midrule"]
    foot = [r"\bottomrule", r"\end{tabular}"]
    if table.footnote:
        foot.insert(1, rf"\multicolumn{{{len(alignment)}}}{{l}}{{\footnotesize {_latex(table.footnote)}}} \\")
    if table.caption:
        head = [r"\begin{table}", r"\centering", rf"\caption{{{_latex(table.caption)}}}", *head]
        foot.append(r"\end{table}")
    return Parts("\n".join([*head, ""]), body, "\n".join([*foot, ""]))


def _group_lines(groups: Sequence[str]) -> Iterator[str]:
    cells, rules, before = [], [], 0
    for group, width in ((group, len(list(alike))) for group, alike in groupby(groups)):
        cells.append(rf"\multicolumn{{{width}}}{{c}}{{{_latex(group)}}}")
        rules += [rf"\cmidrule(lr){{{before + 1}-{before + width}}}"] * bool(group)
        before += width
    if rules:
        yield from (" & ".join(cells) + r" \\", " ".join(rules))


def _latex(text: str) -> str:
    return "".join(
        _LATEX.get(char, char if char.isascii() or char.lower() in _LETTERS_THAT_LATEX_HAS else "?")
        for char in _one_line(text)
    )


def _one_line(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f]+", " ", text).strip()


class Format(NamedTuple):
    title: str
    suffix: str
    parts: Callable[[Table], Parts]

    def render(self, table: Table) -> str:
        return self.parts(table).joined()


FORMATS = {
    "csv": Format("CSV", "csv", _csv_parts),
    "markdown": Format("Markdown", "md", _markdown_parts),
    "latex": Format("LaTeX", "tex", _latex_parts),
}
