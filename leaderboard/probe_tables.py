"""Continual pretraining and suites of probes as tables of text, the same in the terminal and on the page."""

from collections.abc import Sequence

from clbench.leaderboard.cells import (
    PLUS_MINUS,
    as_both,
    as_interval,
    as_relative,
    checked_cell,
    cost_cell,
    method_cell,
)
from clbench.leaderboard.run_page import run_link
from clbench.leaderboard.table import GAP, Cell, Table
from clbench.results.intervals import interval
from clbench.results.pretraining import Comparison, Point
from clbench.results.probes import ALL, ProbeScores, SuiteSummary, group_names
from clbench.results.ranking import Entry
from clbench.results.rounding import rounded, signed

TEXT_COLUMNS = ("Method", "Strategy", "Objective", "Checked")
PARTS = {"All classes": "all", "A's classes": "a", "B's classes": "b"}


def strategy_table(comparison: Comparison, name: str = "") -> Table:
    def row(point: Point) -> dict[str, str | Cell]:
        gain = comparison.gain_over_retraining(point)
        return {
            **_names(point),
            **{title: as_interval(interval(point.accuracies(part))) for title, part in PARTS.items()},
            "vs. retraining": GAP if gain is None else signed(gain),
            "Objective": point.objective,
            "Sees": point.stage.data,
            "Seeds": str(len(point.runs)),
            "Compute": cost_cell(point.as_row(), "flops"),
            "Checked": checked_cell([point.as_row()]),
        }

    return Table.of(name, (map(row, comparison.points)), TEXT_COLUMNS, footnote=PLUS_MINUS)


def strategy_notes(comparison: Comparison) -> list[str]:
    notes = [
        "B is the stage that is being learnt, and A is all that came before it. Stage A is the first stage, "
        "trained from random weights. Each row counts only its own images and compute, not those of the "
        "network that it starts from. Accuracies are among all the classes that a network knows."
    ]
    if any(not run.checks.batch_independent for p in comparison.points for run in p.runs if run.checks):
        notes.append("Some of these runs predict differently alone and in a batch: see `clbench check`.")
    remarks = {f"{point.label}: {note}": None for point in comparison.points for note in point.runs[0].notes}
    return [*notes, *remarks]


def group_table(comparison: Comparison, measured_by: str, name: str = "") -> Table:
    names = group_names(comparison.example.probe_groups)
    points = [point for point in comparison.points if measured_by in point.probes]
    return Table.of(
        name,
        (_names(point) | _groups(point.probes[measured_by], names) for point in points),
        TEXT_COLUMNS,
        meanings=_of_groups(names),
    )


def task_table(comparison: Comparison, measured_by: str, name: str = "") -> Table:
    tasks = comparison.tasks(measured_by)
    points = [point for point in comparison.points if measured_by in point.probes]
    return Table.of(
        name,
        (
            {**_names(point), **{task: as_both(point.probes[measured_by].tasks.get(task)) for task in tasks}}
            for point in points
        ),
        TEXT_COLUMNS,
        meanings=dict.fromkeys(
            tasks, "The score relative to scratch on that probe, and in brackets the accuracy."
        ),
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
    listed = ", ".join(f"{task} {rounded(scratch[task] or 0)}%" for task in comparison.tasks(measured_by))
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
                "Checked": checked_cell(list(scores.tasks.values())),
            }
            for label, scores in summary.rows.items()
        ),
        TEXT_COLUMNS,
        meanings=_of_groups(names),
    )


def probed_networks_table(rows: Sequence[Entry], name: str) -> Table:
    """One probe's results on the networks that pretraining made, best first."""
    return Table.of(
        name,
        (
            {
                "Method": method_cell(entry, entry.label),
                "Weights": "fine-tuned" if entry.runs[0].trains_backbone else "frozen",
                "vs. scratch": Cell(as_relative(entry.relative)),
                "Accuracy": Cell(
                    as_interval(interval([run.score for run in entry.runs])), page=run_link(entry.runs[0])
                ),
                "Runs": str(len(entry.runs)),
                "Checked": checked_cell([entry]),
            }
            for entry in sorted(rows, key=lambda entry: -entry.accuracy)
        ),
        [*TEXT_COLUMNS, "Weights"],
        footnote="± gives the 95% interval of the mean over runs.",
    )


def _of_groups(names: Sequence[str]) -> dict[str, str]:
    meaning = "The mean score relative to scratch over the probes of that group."
    return dict.fromkeys(names, meaning) | {ALL: "The mean score relative to scratch over all probes."}


def _names(point: Point) -> dict[str, str]:
    return {
        "Strategy": point.label + f", {point.objective}" * (point.objective != "supervised"),
        "Images": f"{point.stage.budget:,}",
    }


def _groups(scores: ProbeScores, names: Sequence[str]) -> dict[str, str]:
    return {name: as_relative(scores.relative(name)) for name in names}
