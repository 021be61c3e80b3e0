"""What the pages show of a ranking, of a suite's standings, and of one method's row."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from clbench.leaderboard import plots, tables
from clbench.leaderboard.table import Table
from clbench.protocol.scenarios.base import SCENARIOS
from clbench.results.ranking import Entry, Ranking, describe_settings, settings_in_use
from clbench.results.schema import Result, TuningLog
from clbench.results.standings import Standings

Section = dict[str, Any]


def ranking_section(ranking: Ranking, name: str) -> Section:
    run, accuracy = ranking.example, f"{next(iter(SCENARIOS[ranking.example.scenario].columns))} (%)"
    rivals, references = _rivals_and_references(ranking)

    def against(cost: str, title: str) -> plots.Figure:
        points = {entry.label: (entry.cost(cost), entry.accuracy) for entry in [*rivals, *references]}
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
            "Accuracy against state": against("state_bytes", "Bytes carried between tasks"),
        },
    }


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
    rows = zip(*(each.accuracy for each in entry.runs), strict=True)
    matrix = [[fmean(cell) for cell in zip(*row, strict=True)] for row in rows]
    return {
        "entry": entry,
        "run": run,
        "overrides": describe_settings(run.overrides),
        "relative": tables.as_relative(entry.relative),
        "table": Table.of(name, map(_seed_row, entry.runs), ["Hardware", "Run"]),
        "matrix": plots.accuracy_matrix(matrix) if len(matrix) > 1 else None,
        "settings": settings_in_use(run.config),
        "searches": [_search(log, f"{name}-search-{number}") for number, log in enumerate(run.tuning, 1)],
    }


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
