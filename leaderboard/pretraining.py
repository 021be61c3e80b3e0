"""The tables and plots of continual pretraining and of probes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from clbench.leaderboard.measures import (
    PLUS_MINUS,
    as_both,
    as_interval,
    as_relative,
    checked_cell,
    cost_cell,
    method_cell,
)
from clbench.leaderboard.plots import Line, bars_by_task, lines_over_budgets, lines_over_stages
from clbench.leaderboard.run_pages import run_link
from clbench.leaderboard.table import GAP, Cell, Table
from clbench.results.pretraining import (
    ALL,
    FROZEN,
    Comparison,
    Point,
    ProbeScores,
    SuiteSummary,
    Trajectory,
    group_names,
    trajectories,
)
from clbench.results.ranking import Entry
from clbench.results.statistics import interval, rounded, signed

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


def pretraining_section(comparison: Comparison, name: str) -> dict[str, Any]:
    return {
        "comparison": comparison,
        "run": comparison.example,
        "table": strategy_table(comparison, name),
        "notes": strategy_notes(comparison),
        "plots": {
            title: _plot(comparison, partial(Point.accuracy, part=part), "Accuracy (%)")
            for title, part in PARTS.items()
            if _has_budgets_to_plot(comparison)
        },
        "measurements": [
            _measurement(comparison, measured_by, f"{name}-probes-{number}")
            for number, measured_by in enumerate(comparison.measurements, 1)
        ],
    }


def suite_section(summary: SuiteSummary, name: str) -> dict[str, Any]:
    bars = {
        label.replace(FROZEN, "frozen"): {
            task: row.tasks[task].accuracy for task in summary.groups if task in row.tasks
        }
        for label, row in summary.rows.items()
    }
    bars |= {"scratch (reference)": dict(summary.scratch)} if summary.scratch else {}
    return {
        "summary": summary,
        "table": suite_table(summary, name),
        "plot": bars_by_task(bars, "Accuracy (%)"),
    }


def _measurement(comparison: Comparison, measured_by: str, table_name: str) -> dict[str, Any]:
    def plots(names: list[str]) -> dict[str, Any]:
        found = {
            name: _plot(comparison, partial(_relative, measured_by, name), "Relative to scratch (%)")
            for name in names
        }
        return {
            name: figure
            for name, figure in found.items()
            if figure["data"] and _has_budgets_to_plot(comparison)
        }

    return {
        "name": measured_by,
        "groups": group_table(comparison, measured_by, table_name),
        "tasks": task_table(comparison, measured_by, f"{table_name}-each"),
        "note": denominator_note(comparison, measured_by),
        "group_plots": plots(group_names(comparison.example.probe_groups)),
        "task_plots": plots(comparison.tasks(measured_by)),
    }


def _has_budgets_to_plot(comparison: Comparison) -> bool:
    """A sequence of stages at one budget has plots of its own."""
    budgets = {point.stage.budget for point in comparison.points if not point.stage.is_stage_a}
    return len(budgets) > 1 or not comparison.example.stage_names


def _relative(measured_by: str, name: str, point: Point) -> float | None:
    score = point.probes[measured_by].relative(name) if measured_by in point.probes else None
    return None if score is None else 100 * score


def _plot(comparison: Comparison, value: Callable[[Point], float | None], y_title: str) -> dict[str, Any]:
    lines: dict[tuple[str, str, bool], dict[int, float]] = {}
    for point in comparison.points:
        points = lines.setdefault((point.label, point.objective, point.stage.is_stage_a), {})
        if (height := value(point)) is not None:
            points[point.stage.budget] = height
    return lines_over_budgets(
        [Line(label, objective, points, level) for (label, objective, level), points in lines.items()],
        y_title,
    )


def sequence_section(stages: Sequence[Comparison], name: str) -> dict[str, Any]:
    lines, names = (
        {_label(line.points[-1]): line for line in trajectories(stages)},
        stages[-1].example.stage_names,
    )
    probes = dict.fromkeys(
        (how, task) for stage in stages for how in stage.measurements for task in stage.tasks(how)
    )
    return {
        "comparison": stages[-1],
        "names": names,
        "probes": [
            _probe(lines, names, how, task, f"{name}-{number}")
            for number, (how, task) in enumerate(probes, 1)
        ],
    }


def _probe(
    lines: dict[str, Trajectory], names: Sequence[str], how: str, task: str, name: str
) -> dict[str, Any]:
    by_stage: dict[str, dict[float, float]] = {label: {} for label in lines}
    by_compute: dict[str, dict[float, float]] = {label: {} for label in lines}
    for label, line in lines.items():
        for point, flops in zip(line.points, line.flops, strict=True):
            if how in point.probes and (entry := point.probes[how].tasks.get(task)):
                by_stage[label][point.runs[0].stage_number] = by_compute[label][flops] = entry.accuracy
    columns = {f"After {stage}": number for number, stage in enumerate(names, 1)}
    rows = [
        {"Strategy": label}
        | {title: rounded(found[at]) if at in found else GAP for title, at in columns.items()}
        for label, found in by_stage.items()
    ]
    meanings = dict.fromkeys(columns, "The probe's accuracy on the network as that stage left it.")
    return {
        "task": task,
        "how": how,
        "table": Table.of(name, rows, ["Strategy"], meanings=meanings),
        "plots": {
            f"{task} over the stages": lines_over_stages(by_stage, "Accuracy (%)", names),
            f"{task} over compute": lines_over_stages(by_compute, "Accuracy (%)"),
        },
    }


def _label(point: Point) -> str:
    return f"{point.as_row().label} a stage"
