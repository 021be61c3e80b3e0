"""Continual pretraining and suites of probes as tables of text, the same in the terminal and on the page."""

from collections.abc import Sequence

from clbench.leaderboard.measures import scaled
from clbench.leaderboard.table import GAP, Table
from clbench.leaderboard.tables import as_both, as_interval, as_relative
from clbench.results.intervals import interval
from clbench.results.pretraining import Comparison, Point
from clbench.results.probes import ProbeScores, SuiteSummary, group_names

TEXT_COLUMNS = ("Method", "Strategy", "Objective", "Checked")
PARTS = {"All classes": "all", "A's classes": "a", "B's classes": "b"}


def strategy_table(comparison: Comparison, name: str = "") -> Table:
    def row(point: Point) -> dict[str, str]:
        gain = comparison.gain_over_retraining(point)
        return {
            **_names(point),
            **{title: as_interval(interval(point.accuracies(part))) for title, part in PARTS.items()},
            "vs. retraining": GAP if gain is None else f"{gain:+.1f}",
            "Objective": point.objective,
            "Sees": point.stage.data,
            "Seeds": str(len(point.runs)),
            "Compute": scaled(point.runs[0].cost.flops, "FLOP"),
            "Checked": point.runs[0].origin.trust,
        }

    return Table.of(name, (map(row, comparison.points)), TEXT_COLUMNS)


def strategy_notes(comparison: Comparison) -> list[str]:
    notes = [
        "Accuracies are over all the classes that a head knows. The images and compute of stage A are not "
        "counted again in the strategies that start from it."
    ]
    if any(not run.checks.batch_independent for p in comparison.points for run in p.runs if run.checks):
        notes.append("Some of these runs predict differently alone and in a batch: see `clbench check`.")
    remarks = {f"{point.label}: {note}": None for point in comparison.points for note in point.runs[0].notes}
    return [*notes, *remarks]


def group_table(comparison: Comparison, measured_by: str, name: str = "") -> Table:
    names = group_names(comparison.example.probe_groups)
    points = [point for point in comparison.points if measured_by in point.probes]
    return Table.of(
        name, (_names(point) | _groups(point.probes[measured_by], names) for point in points), TEXT_COLUMNS
    )


def task_table(comparison: Comparison, measured_by: str, name: str = "") -> Table:
    tasks = comparison.tasks(measured_by)
    points = [point for point in comparison.points if measured_by in point.probes]
    return Table.of(
        name,
        (
            _names(point) | {task: as_both(point.probes[measured_by].tasks.get(task)) for task in tasks}
            for point in points
        ),
        TEXT_COLUMNS,
    )


def denominator_note(comparison: Comparison, measured_by: str) -> str:
    entries = [
        item
        for p in comparison.points
        if measured_by in p.probes
        for item in p.probes[measured_by].tasks.items()
    ]
    scratch = {task: entry.scratch for task, entry in entries}
    if None in scratch.values():
        return "Some probes have no scratch reference yet: run again without --no-reference."
    listed = ", ".join(f"{task} {scratch[task]:.1f}%" for task in comparison.tasks(measured_by))
    return f"Relative to training on each probe from scratch: {listed}."


def suite_table(summary: SuiteSummary, name: str = "") -> Table:
    names = group_names(summary.groups)
    return Table.of(
        name,
        (
            {
                "Method": label,
                **_groups(scores, names),
                "Tasks": f"{len(scores.tasks)} of {len(summary.groups)}",
            }
            for label, scores in summary.rows.items()
        ),
        TEXT_COLUMNS,
    )


def _names(point: Point) -> dict[str, str]:
    return {
        "Strategy": point.label + f", {point.objective}" * (point.objective != "supervised"),
        "Images": f"{point.stage.budget:,}",
    }


def _groups(scores: ProbeScores, names: Sequence[str]) -> dict[str, str]:
    return {name: as_relative(scores.relative(name)) for name in names}
