"""Every row of every ranking, as numbers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from clbench.leaderboard.measures import COSTS
from clbench.leaderboard.table import Table
from clbench.results.intervals import interval
from clbench.results.pretraining import compare_strategies
from clbench.results.ranking import Entry, describe_settings, rank, varied_settings
from clbench.results.schema import Result

ALL_RESULTS = "all"
_METRICS = ("inc_acc", "learning_acc", "forgetting")
_TEXT = (
    "benchmark",
    "backbone",
    "overrides",
    "method",
    "role",
    "seeds",
    "entry",
    "checked",
    "name",
    "precision",
)


def flat_rows(results: Sequence[Result], *, per_seed: bool = False) -> list[dict[str, Any]]:
    """Each setting that varies between a method's rows is a column."""
    rankings, entries = rank(results), []
    for ranking in rankings:
        entries += [(entry, entry.unranked_because or "ranked") for entry in ranking.entries]
        entries += [(ranking.reference, "reference")] if ranking.reference else []
    for comparison in compare_strategies(results):
        stage = f", stage {len(names)}" if (names := comparison.example.stage_names) else ""
        for point in comparison.points:
            row = point.as_row()
            entries.append(
                (replace(row, label=row.label + stage * (not point.stage.is_stage_a)), "pretraining")
            )
        entries += [(entry, "probe") for entry in comparison.probe_rows()]
    if per_seed:
        entries = [(replace(entry, runs=(run,)), role) for entry, role in entries for run in entry.runs]
    keys = dict.fromkeys(key for varied in varied_settings(rankings).values() for key in varied)
    rows = []
    for entry, role in entries:
        run, values = entry.runs[0], _row(entry, role)
        values |= {"seed": run.seed, "run": run.id} if per_seed else {}
        rows.append(
            values | {f"setting.{key}" if key in values else key: run.config.get(key) for key in keys}
        )
    return rows


def flat_table(results: Sequence[Result]) -> Table:
    def text(value: object) -> str:
        return "" if value is None else f"{value:.10g}" if isinstance(value, float) else str(value)

    return Table.of(
        ALL_RESULTS, ({key: text(value) for key, value in row.items()} for row in flat_rows(results)), _TEXT
    )


def _row(entry: Entry, role: str) -> dict[str, Any]:
    run = entry.runs[0]
    metrics = {name: entry.metric(name) if run.metrics else None for name in _METRICS}
    return {
        "benchmark": run.benchmark,
        "backbone": run.backbone,
        "overrides": describe_settings(run.overrides),
        "method": entry.label,
        "role": role,
        "relative": entry.relative,
        "accuracy": entry.accuracy,
        "ci95": interval([run.score for run in entry.runs]).margin,
        "scratch": entry.scratch,
        **{name: value and value[0] for name, value in metrics.items()},
        "seeds": " ".join(map(str, entry.seeds)),
        **{name: round(entry.cost(name)) for name in ("memory_images", "flops", "state_bytes")},
        "entry": run.origin.entry,
        "checked": run.origin.trust,
        "name": run.method,
        "precision": " ".join(entry.precisions),
        **{
            name: (found := COSTS[name].of(entry)) and round(found[0])
            for name in ("added_bytes", "prediction_flops")
        },
    }
