"""Tables as CSV, Markdown and LaTeX. Submitted text stays text in each."""

import csv
import io
import re
from collections.abc import Callable
from typing import NamedTuple

from clbench.leaderboard.table import Table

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

    header, *body = ([*map(escaped, cells)] for cells in [table.columns, *table.texts()])
    rule = [":--" if column in table.text_columns else "--:" for column in table.columns]
    return "".join(map(line, [header, rule, *body]))


def as_latex(table: Table) -> str:
    """A tabular for the booktabs package."""

    def character(char: str) -> str:
        return _LATEX.get(char, char if char.isascii() or char.lower() in _LETTERS_THAT_LATEX_HAS else "?")

    header, *body = (
        " & ".join("".join(map(character, _one_line(cell))) for cell in cells) + r" \\"
        for cells in [table.columns, *table.texts()]
    )
    alignment = "".join("l" if column in table.text_columns else "r" for column in table.columns) or "l"
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *body, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", ""])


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
