"""The first page: what is measured, who leads, and where to go on."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from clbench.leaderboard.cells import as_relative
from clbench.leaderboard.table import Cell, Table, page_of
from clbench.leaderboard.tables import BY_ACCURACY, COVERS
from clbench.results.gaps import NO_WINNER
from clbench.results.ranking import Ranking

LEADERS = 5
_COLUMNS = (
    "Rank",
    "Method",
    "vs. scratch",
    "Mean rank",
    "Accuracy",
    "Last-Acc",
    "Avg-Acc",
    "Stored images",
    "Seeds",
)

Section = dict[str, Any]


def example_of(rankings: Sequence[Ranking]) -> Section | None:
    """A real row that shows what a relative score is: the leader of the largest ranking."""
    scored = [found for found in rankings if found.ranked and found.ranked[0].relative is not None]
    if not scored:
        return None
    entry = max(scored, key=lambda found: (not found.example.custom, len(found.ranked))).ranked[0]
    return {"entry": entry, "relative": as_relative(entry.relative)}


def leaders_of(kind: str, page: Section, description: str) -> Section:
    """`page` is what fills a suite's or a benchmark's page."""
    return {
        "name": page["name"],
        "page": page_of(kind, page["name"]),
        "description": description,
        "tops": list(_tops(page)),
    }


def _tops(page: Section) -> Iterator[Section]:
    for section in page["rankings"]:
        view, run = section["views"][0], section["run"]
        if ranked := [row for row in view["table"].rows if not row.is_aside]:
            # The suite's own page explains the remarks beside a rank.
            rows = [
                replace(row, cells=[Cell(str(at), at), *row.cells[1:]])
                for at, row in enumerate(ranked[:LEADERS], 1)
            ]
            table = replace(view["table"], rows=rows, footnote="")
            short = table.without(*set(table.columns) - set(_COLUMNS))
            top = _top(run.backbone, run.custom, section["overrides"], short, len(ranked) - LEADERS)
            caveats = (BY_ACCURACY, NO_WINNER, COVERS, *(f"{row.pick}: " for row in rows))
            yield top | {"caveats": [note for note in view["notes"] if note.startswith(caveats)]}
    for section in page["summaries"]:
        summary = section["summary"]
        yield _top(summary.backbone, summary.custom, summary.overrides, section["table"], 0)
    for section in page["comparisons"]:
        comparison = section["comparison"]
        if any(comparison.example.stage_number < len(found["names"]) for found in page["sequences"]):
            continue
        table = replace(section["table"], footnote="").without(
            "Checked", "A's classes", "B's classes", "Objective", "Sees", "Seeds", "Compute"
        )
        run = comparison.example
        title = run.architecture + f", in the last of {len(run.stage_names)} stages" * bool(run.stage_names)
        yield _top(title, comparison.custom, comparison.overrides, table, 0)


def _top(title: str, is_custom: bool, overrides: str, table: Table, more: int) -> Section:
    about = {"title": title, "custom": is_custom, "overrides": overrides}
    return about | {"table": table, "more": max(0, more), "caveats": []}
