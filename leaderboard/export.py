"""Tables as CSV, Markdown and LaTeX. Submitted text stays text in each."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from clbench.leaderboard.table import Cell, Table

_NUMBER = re.compile(r"-|[+-]?\d[\d.,e+-]*%?( ± [\d.]+%?)?( \([\d.]+\))?")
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
}
_LETTERS_THAT_LATEX_HAS = set("àáâãäåæçèéêëìíîïñòóôõöøùúûüýÿßšžčłœ")


def as_csv(table: Table) -> str:
    text = io.StringIO()
    lines = ([_not_a_formula(cell) for cell in line] for line in [table.columns, *table.texts()])
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue()


def _not_a_formula(text: str) -> str:
    text = _one_line(text)
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text) else text


def as_markdown(table: Table) -> str:
    def line(cells: list[str]) -> str:
        return f"| {' | '.join(cells)} |\n"

    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", _one_line(text))

    body = [
        [f"**{escaped(cell.text)}**" if cell.is_best else escaped(cell.text) for cell in row.cells]
        for row in table.rows
    ]
    rule = [":--" if column in table.text_columns else "--:" for column in table.columns]
    lines = map(line, [[*map(escaped, table.columns)], rule, *body])
    return "".join(lines) + f"\n{escaped(table.caption)}\n" * bool(table.caption)


def as_latex(table: Table) -> str:
    """A tabular for the booktabs package, within a table if it has a caption."""

    def cell_of(cell: Cell, column: str) -> str:
        text = _latex(cell.text)
        text = text if column in table.text_columns else re.sub(r"(?<![\w.])-(?=\d)", "$-$", text)
        return rf"\textbf{{{text}}}" if cell.is_best else text

    groups = table.groups or [""] * len(table.columns)
    titles = [_latex(column.removeprefix(group)) for column, group in zip(table.columns, groups, strict=True)]
    header, *body = (
        " & ".join(cells) + r" \\"
        for cells in [titles, *(list(map(cell_of, row.cells, table.columns)) for row in table.rows)]
    )
    alignment = "".join("l" if column in table.text_columns else "r" for column in table.columns) or "l"
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", *_group_lines(groups), header, r"\midrule"]
    lines += [*body, r"\bottomrule", r"\end{tabular}"]
    if table.caption:
        lines = [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_latex(table.caption)}}}",
            *lines,
            r"\end{table}",
        ]
    return "\n".join([*lines, ""])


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
    render: Callable[[Table], str]


FORMATS = {
    "csv": Format("CSV", "csv", as_csv),
    "markdown": Format("Markdown", "md", as_markdown),
    "latex": Format("LaTeX", "tex", as_latex),
}
