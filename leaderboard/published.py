"""Figures from papers. They are shown beside measured ones, and never ranked with them."""

import csv
from collections.abc import Container, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from clbench.files import read_toml
from clbench.leaderboard.table import GAP, Cell, Row, Table, page_of
from clbench.results.ranking import Entry, Ranking, describe_settings, label_of
from clbench.results.statistics import rounded, signed

_FOLDER = Path(__file__).parent / "papers"
_EXTRA_COLUMNS = {"Inc-Acc": "inc_acc", "Learning": "learning_acc", "Forgetting": "forgetting"}

_SPREAD = "Accuracies are as printed, and ± is the paper's own spread over its runs."

Figure = dict[str, str]


@cache
def figures() -> list[Figure]:
    with (_FOLDER / "figures.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@cache
def papers() -> dict[str, Any]:
    return read_toml(_FOLDER / "papers.toml")


def figures_of(benchmarks: Iterable[str]) -> list[Figure]:
    names = set(benchmarks)
    return [figure for figure in figures() if figure["benchmark"] in names]


def paper_on_other_weights(benchmarks: Iterable[str], backbone: str) -> str | None:
    """The paper that has figures for these benchmarks, if none of them is on this backbone."""
    found = figures_of(benchmarks)
    if not found or any(figure["backbone"] == backbone for figure in found):
        return None
    return str(papers()[found[0]["paper"]]["cite"])


def citation(found: Sequence[Figure]) -> str:
    cited = (papers()[key] for key in dict.fromkeys(figure["paper"] for figure in found))
    return " ".join(f"From {paper['cite']}, “{paper['title']}”." for paper in cited)


def benchmark_table(name: str, found: Sequence[Figure]) -> Table:
    extras = {title: key for title, key in _EXTRA_COLUMNS.items() if any(figure[key] for figure in found)}
    rows = [
        _names(figure)
        | {"Accuracy": _printed(figure["accuracy"], figure["spread"])}
        | {
            title: _printed(figure[key], figure["inc_spread"] * (key == "inc_acc"))
            for title, key in extras.items()
        }
        | {"Note": figure["note"]}
        for figure in found
    ]
    return Table.of(f"published-{name}", rows, ["Row", "Backbone", "Note"], footnote=_SPREAD)


def suite_table(name: str, benchmarks: Sequence[str], found: Sequence[Figure]) -> Table:
    """The main tables, without the ablations: those are on each benchmark's page."""
    main = [figure for figure in found if figure["table"] in ("1", "2")] or found
    lines: dict[tuple[str, str], dict[str, str]] = {}
    for figure in main:
        line = lines.setdefault((figure["row"], figure["backbone"] or GAP), dict.fromkeys(benchmarks, GAP))
        line[figure["benchmark"]] = _printed(figure["accuracy"], figure["spread"])
    meanings = dict.fromkeys(benchmarks, "The accuracy on that benchmark.")
    rows = [{"Row": row, "Backbone": backbone, **line} for (row, backbone), line in lines.items()]
    return Table.of(f"published-{name}", rows, ["Row", "Backbone"], footnote=_SPREAD, meanings=meanings)


def method_table(method: str, with_pages: Container[str]) -> Table | None:
    """Its figures in the main tables of the papers."""
    found = [figure for figure in figures() if figure["method"] == method]
    once = {(figure["benchmark"], figure["backbone"]): figure for figure in reversed(found)}
    rows = [
        {
            "Benchmark": Cell(name, page=page_of("benchmark", name) if name in with_pages else ""),
            "Backbone": Cell(figure["backbone"] or GAP),
            "Accuracy": Cell(_printed(figure["accuracy"], figure["spread"])),
            "Source": Cell(f"{papers()[figure['paper']]['cite']}, Table {figure['table']}"),
            **({"Note": Cell(figure["note"])} if any(each["note"] for each in once.values()) else {}),
        }
        for (name, _), figure in reversed(once.items())
    ]
    return (
        Table.of(
            f"published-for-{method}", rows, ["Benchmark", "Backbone", "Source", "Note"], footnote=_SPREAD
        )
        if rows
        else None
    )


def table_notes(found: Sequence[Figure]) -> list[str]:
    notes = (papers()[figure["paper"]].get("table_differences", {}).get(figure["table"]) for figure in found)
    return list(dict.fromkeys(filter(None, notes)))


def comparison(name: str, rankings: Sequence[Ranking]) -> tuple[Table, list[str]]:
    """Each measured row that a paper also has, and how the two protocols differ in general."""
    rows, notes = [], []
    for ranking in (ranking for ranking in rankings if not ranking.example.custom):
        for entry in ranking.rows:
            if figure := _match(entry):
                paper, difference = papers()[figure["paper"]], entry.accuracy - float(figure["accuracy"])
                cells = [
                    Cell(entry.label),
                    Cell(entry.runs[0].backbone),
                    Cell(rounded(entry.accuracy)),
                    Cell(figure["accuracy"]),
                    Cell(signed(difference)),
                    Cell(f"Table {figure['table']}: {figure['row']}"),
                    Cell(" ".join(_differences(entry, figure, paper))),
                ]
                rows.append(Row(cells))
                notes += [*paper["differences"], *table_notes([figure])]
    columns = [
        "Method",
        "Backbone",
        "Measured",
        "Published",
        "Difference",
        "Their row",
        "How this run differs",
    ]
    text = frozenset(columns) - {"Measured", "Published", "Difference"}
    return Table(f"{name}-against-published", columns, rows, text), list(dict.fromkeys(notes))


def _match(entry: Entry) -> Figure | None:
    """The row with the same settings, else the method's defaults; the same weights, else the usual ones."""
    run = entry.runs[0]
    exact = label_of(run.model_copy(update={"execution": {}}))
    alike = [figure for figure in figures_of([run.benchmark]) if figure["method"] in (exact, run.method)]
    is_random = run.backbone.endswith(".random")
    alike = [figure for figure in alike if figure["backbone"].endswith(".random") == is_random]
    return max(
        alike,
        key=lambda figure: (
            figure["method"] == exact,
            figure["backbone"] == run.backbone,
            not figure["note"],
            figure["backbone"].endswith(("in1k", "supervised weights")),
        ),
        default=None,
    )


def _differences(entry: Entry, figure: Figure, paper: dict[str, Any]) -> Iterable[str]:
    run = entry.runs[0]
    if run.backbone != figure["backbone"]:
        yield "Other weights."
    if entry.label != figure["method"] and (
        settings := describe_settings(run.changed_settings | run.execution)
    ):
        yield f"Settings: {settings}."
    if len(entry.seeds) != (theirs := paper.get("seeds", 3)):
        yield f"Seeds: {len(entry.seeds)} here, {theirs} there."
    yield f"Computed in {run.environment.precision}."
    if remark := paper.get("method_differences", {}).get(run.method.partition("+")[0]):
        yield remark


def _names(figure: Figure) -> dict[str, str]:
    return {"Table": figure["table"], "Row": figure["row"], "Backbone": figure["backbone"] or GAP}


def _printed(value: str, spread: str) -> str:
    return f"{value} ± {spread}" if spread else value or GAP
