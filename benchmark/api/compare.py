"""`clbench.compare`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clbench.errors import InputError
from clbench.results.bootstrap import Gap, credits, paired_gap
from clbench.results.differences import Difference, differences, source_diff
from clbench.results.identity import share_test_images
from clbench.results.ranking import Entry
from clbench.results.schema import Result
from clbench.results.store import PREDICTIONS_FILE, finished_run, is_whole, read_predictions


@dataclass(frozen=True)
class AfterTask:
    first: float
    second: float
    disagreements: int | None
    """The test images that they put in different classes. None unless both have learnt the same tasks."""
    gap: Gap | None


@dataclass(frozen=True)
class RunComparison:
    """The two results, their `differences`, their accuracies after all `tasks`, and the final `gap`."""

    first: Result
    second: Result
    differences: list[Difference]
    source_diff: str | None
    """None unless both are runs of a plug-in and have their copy of it."""
    tasks: list[AfterTask]
    gap: Gap | None
    """The second's accuracy less the first's. None if they were not scored alike on the same images."""

    @property
    def parts_at(self) -> int | None:
        """The first task, counted from 1, after which a prediction or the accuracy differs."""
        differs = (task.disagreements or task.first != task.second for task in self.tasks)
        return next((number for number, found in enumerate(differs, 1) if found), None)


def compare(first: str | Path, second: str | Path) -> RunComparison:
    """What differs between two runs, given their folders, and whether their gap is more than noise."""
    (here, one), (there, other) = finished_run(first), finished_run(second)
    folders = here, there
    for folder in folders:
        if not is_whole(folder / PREDICTIONS_FILE):
            raise InputError(f"{folder / PREDICTIONS_FILE} is missing or damaged. Repeat its run's command.")
    (labels, ours), (other_labels, theirs) = map(read_predictions, folders)
    is_paired = share_test_images(one, other) and np.array_equal(labels, other_labels)
    is_paired &= one.scenario == other.scenario and set(one.class_order) == set(other.class_order)

    def gap_after(task: int) -> Gap:
        return paired_gap([credits(other, labels, theirs, task)], [credits(one, labels, ours, task)])

    curves = [Entry("", (run,), None).curve for run in (one, other)]
    is_aligned = is_paired and one.split == other.split
    tasks = [
        AfterTask(a, b, int((ours[task] != theirs[task]).sum()), gap_after(task))
        if is_aligned
        else AfterTask(a, b, None, None)
        for task, (a, b) in enumerate(zip(*curves, strict=True) if one.task_sizes == other.task_sizes else [])
    ]
    gap = gap_after(-1) if is_paired else None
    return RunComparison(one, other, differences(one, other), source_diff(*folders), tasks, gap)
