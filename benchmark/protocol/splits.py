"""Which classes arrive when."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from clbench.errors import InputError


@dataclass(frozen=True)
class Split:
    class_order: tuple[int, ...]
    """Official labels in order of arrival. Methods know a class by its place in this order."""
    task_sizes: tuple[int, ...]
    """How many new classes each task brings."""

    @property
    def tasks(self) -> list[range]:
        ends = accumulate(self.task_sizes)
        return [range(end - size, end) for end, size in zip(ends, self.task_sizes, strict=True)]

    def official(self, classes: range) -> tuple[int, ...]:
        return self.class_order[classes.start : classes.stop]

    def arrival(self, labels: np.ndarray) -> np.ndarray:
        """Official labels as places in the order of arrival."""
        places = np.full(max(self.class_order) + 1, -1, dtype=np.int64)
        places[list(self.class_order)] = np.arange(len(self.class_order))
        return places[labels]

    def first(self, tasks: int) -> "Split":
        sizes = self.task_sizes[:tasks]
        return Split(self.class_order[: sum(sizes)], sizes)


def seeded_order(classes: int, seed: int) -> tuple[int, ...]:
    # The legacy generator gives the orders of the SLCA authors' code; default_rng does not.
    return tuple(np.random.RandomState(seed).permutation(classes).tolist())


def domain_split(labels: int, order: Sequence[int]) -> Split:
    """One task for each domain, with that domain's label of every class."""
    classes = labels // len(order)
    arrival = (domain * classes + at for domain in order for at in range(classes))
    return Split(tuple(arrival), (classes,) * len(order))


def task_sizes(classes: int, tasks: int) -> tuple[int, ...]:
    """ceil(classes / tasks) each with the remainder last, or evenly where that leaves a task empty."""
    if tasks > classes:
        raise InputError(
            f"{tasks} tasks need at least {tasks} classes, but there are {classes}. Use fewer tasks."
        )
    size = math.ceil(classes / tasks)
    last = classes - size * (tasks - 1)
    if last > 0:
        return (size,) * (tasks - 1) + (last,)
    return tuple(classes // tasks + (task < classes % tasks) for task in range(tasks))
