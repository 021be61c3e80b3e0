"""The page's section on a benchmark of many stages: each probe over the stages, and over compute."""

from collections.abc import Sequence
from typing import Any

from clbench.leaderboard.plots import lines_over_stages
from clbench.leaderboard.table import GAP, Table
from clbench.results.pretraining import Comparison, Point
from clbench.results.rounding import rounded
from clbench.results.trajectories import Trajectory, trajectories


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
