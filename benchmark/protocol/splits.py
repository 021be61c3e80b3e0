"""Which classes arrive when."""

import math
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from clbench.errors import InputError
from clbench.protocol.benchmark import Benchmark


@dataclass(frozen=True)
class Split:
    class_order: tuple[int, ...]
    """Official labels in order of arrival. Methods know a class by its place in this order."""
    task_sizes: tuple[int, ...]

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


def split_for(benchmark: Benchmark, classes: int, seed: int) -> Split:
    if benchmark.class_order == "seeded":
        order = seeded_order(classes, seed)
    elif benchmark.class_order == "natural":
        order = tuple(range(classes))
    else:
        order = benchmark.class_order
        if not order or len(set(order)) < len(order) or max(order) >= classes:
            raise InputError(f"class_order must list different labels from 0 to {classes - 1}, not {order}.")
    sizes = benchmark.task_sizes or task_sizes(len(order), benchmark.tasks)
    if sum(sizes) != len(order):
        raise InputError(f"task_sizes add up to {sum(sizes)}, but they must cover the {len(order)} classes.")
    return Split(order, sizes)
