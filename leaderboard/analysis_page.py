"""The page of `clbench analyze`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from clbench.leaderboard.pages import write_page
from clbench.leaderboard.plots import lines_over_tasks
from clbench.leaderboard.table import GAP, Table
from clbench.results.ranking import describe_settings
from clbench.results.schema import Study

_COLUMNS = ["Features", "Last-Acc", "Linear probe", "CKA to pre-trained", "CKA to joint"]


def analysis_table(study: Study) -> Table:
    """Each method after its last task."""
    rows = [
        ["pre-trained", GAP, f"{study.pretrained_probe:.1f}", GAP, f"{study.joint.cka_to_pretrained[-1]:.3f}"]
    ]
    for run in [study.joint, *study.methods]:
        accuracies = [f"{values[-1]:.1f}" for values in (run.accuracy, run.probe)]
        similarities = [f"{values[-1]:.3f}" for values in (run.cka_to_pretrained, run.cka_to_joint)]
        rows.append([run.method, *accuracies, *similarities])
    return Table.of(
        f"analysis-{study.benchmark}", (dict(zip(_COLUMNS, row, strict=True)) for row in rows), ["Features"]
    )


def write_analysis(studies: Sequence[Study], path: Path) -> Path:
    return write_page(path, "analysis.html", sections=[_section(study) for study in studies])


def _section(study: Study) -> dict[str, Any]:
    tasks, joint = max(len(run.probe) for run in study.methods), study.joint

    def plot(measure: str, y_title: str, before_learning: float, of_joint: float | None) -> dict[str, Any]:
        curves = {run.method: [before_learning, *getattr(run, measure)] for run in study.methods}
        dashed = {} if of_joint is None else {joint.method: [of_joint] * (tasks + 1)}
        return lines_over_tasks(curves, y_title, first_task=0, dashed=dashed)

    joint_to_pretrained = joint.cka_to_pretrained[-1]
    plots = {
        "Linear probe on all classes": plot("probe", "Accuracy (%)", study.pretrained_probe, joint.probe[-1]),
        "Similarity to the pre-trained features": plot(
            "cka_to_pretrained", "Linear CKA", 1, joint_to_pretrained
        ),
        "Similarity to the jointly trained features": plot(
            "cka_to_joint", "Linear CKA", joint_to_pretrained, None
        ),
    }
    return {
        "study": study,
        "overrides": describe_settings(study.overrides),
        "table": analysis_table(study),
        "plots": plots,
    }
