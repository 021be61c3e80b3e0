"""What the pages show of a ranking, of a suite's standings, and of one method's row."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from clbench.leaderboard import plots, tables
from clbench.leaderboard.measures import COSTS
from clbench.leaderboard.paper import paper_table
from clbench.leaderboard.run_page import has_page
from clbench.leaderboard.table import Cell, Row, Table, page_of
from clbench.protocol.scenarios.base import SCENARIOS
from clbench.results.ranking import Entry, Ranking, describe_settings, settings_in_use
from clbench.results.schema import Result, TuningLog
from clbench.results.standings import Standings

Section = dict[str, Any]


def ranking_section(ranking: Ranking, name: str) -> Section:
    run, accuracy = ranking.example, f"{next(iter(SCENARIOS[ranking.example.scenario].columns))} (%)"
    rivals, references = _rivals_and_references(ranking)

    def against(cost: str, title: str) -> plots.Figure:
        amounts = ((entry, COSTS[cost].of(entry)) for entry in [*rivals, *references])
        points = {entry.label: (amount[0], entry.accuracy) for entry, amount in amounts if amount}
        return plots.points_by_cost(points, title, accuracy)

    return {
        "run": run,
        "overrides": ranking.overrides,
        "table": tables.ranking_table(ranking, name),
        "notes": tables.ranking_notes(ranking),
        "references": _references(ranking),
        "curves": None if run.kind == "probe" else _curves(ranking),
        "costs": {
            "Accuracy against compute": against("flops", "FLOPs of learning"),
            "Accuracy against added state": against("added_bytes", "Bytes kept besides the backbone"),
            "Accuracy against the cost of a prediction": against("prediction_flops", "FLOPs for one image"),
        },
    }


def backbone_table(rankings: Sequence[Ranking], name: str) -> Table | None:
    """The methods that ran on more than one backbone."""
    current = [ranking.only(lambda entry: not entry.runs[0].origin.superseded) for ranking in rankings]
    starts = {
        (row.runs[0].method, found.overrides, row.runs[0].backbone)
        for found in current
        for row in found.ranked
    }
    counts = Counter(start[:2] for start in starts)
    shared = [
        replace(
            found,
            entries=tuple(row for row in found.ranked if counts[row.runs[0].method, found.overrides] > 1),
        )
        for found in current
    ]
    shared = [ranking for ranking in shared if ranking.entries]
    return paper_table(shared, name=name) if shared else None


def standings_section(standings: Standings, name: str) -> Section:
    only = standings.example if len(standings.benchmarks) == 1 else None
    return {
        "run": standings.example.example,
        "overrides": standings.example.overrides,
        "table": tables.standings_table(standings, name),
        "notes": tables.standings_notes(standings),
        "references": _references(only) if only else [],
        "benchmarks": list(standings.rankings),
        "curves": _curves(only) if only else None,
    }


def _rivals_and_references(ranking: Ranking) -> tuple[list[Entry], list[Entry]]:
    joint = ranking.joint
    return [entry for entry in ranking.entries if entry is not joint], list(
        filter(None, [ranking.reference, joint])
    )


def _curves(ranking: Ranking) -> plots.Figure:
    rivals, references = _rivals_and_references(ranking)
    seen = "tasks" if SCENARIOS[ranking.example.scenario].score == "avg_acc" else "classes"
    return plots.lines_over_tasks(
        {entry.label: entry.curve for entry in rivals},
        f"Accuracy on the seen {seen} (%)",
        dashed={f"{entry.label} (reference)": entry.curve for entry in references},
    )


def _references(ranking: Ranking) -> list[tuple[str, str, Entry | None]]:
    return [
        ("Scratch", "random weights, all data at once", ranking.reference),
        ("Frozen", "declared fixed, without replay", ranking.frozen),
        ("Joint", "these weights, all data at once", ranking.joint),
    ]


def row_section(entry: Entry, name: str) -> Section:
    run = entry.runs[0]
    return {
        "entry": entry,
        "run": run,
        "overrides": describe_settings(run.overrides),
        "relative": tables.as_relative(entry.relative),
        "table": _seed_table(entry, name),
        "matrix": plots.accuracy_matrix(entry.matrix) if len(run.accuracy) > 1 else None,
        "settings": settings_in_use(run.config),
        "searches": [_search(log, f"{name}-search-{number}") for number, log in enumerate(run.tuning, 1)],
    }


def _seed_table(entry: Entry, name: str) -> Table:
    table = Table.of(name, map(_seed_row, entry.runs), ["Hardware", "Run"])
    links = [Cell(run.id, page=page_of("run", run.id) * has_page(run)) for run in entry.runs]
    return replace(
        table, rows=[Row([*row.cells[:-1], link]) for row, link in zip(table.rows, links, strict=True)]
    )


def _seed_row(run: Result) -> dict[str, str]:
    where = run.environment
    chosen = {"Chosen": describe_settings(run.sweep.chosen) if run.sweep else ""}
    return {
        "Seed": str(run.seed),
        "Accuracy": f"{run.score:.2f}",
        **(chosen if any(isinstance(value, list) for value in run.config.values()) else {}),
        "Seconds": f"{run.cost.seconds:.0f}",
        "Hardware": f"{where.hardware}, {where.precision}",
        "Run": run.id,
    }


def _search(log: TuningLog, name: str) -> Section:
    rows: Sequence[dict[str, str]] = [
        {
            "Trial": describe_settings(trial.settings),
            "Validation": "failed" if trial.score is None else f"{trial.score:.1f}",
        }
        for trial in log.trials
    ]
    return {"log": log, "table": Table.of(name, rows, ["Trial"])}
