"""Whether the gap between two methods is more than noise, from their predictions on the same test images."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import stdev

import numpy as np

from clbench.protocol.scenarios.base import SCENARIOS
from clbench.results.schema import Result

RESAMPLES = 10_000


@dataclass(frozen=True)
class Gap:
    """In points of accuracy, with its 95% interval."""

    points: float
    low: float
    high: float
    images: int
    seeds: int = 1

    @property
    def is_real(self) -> bool:
        return self.low > 0 or self.high < 0

    def __str__(self) -> str:
        return f"{self.points:+.1f} ({self.low:+.1f} to {self.high:+.1f})"


def credits(run: Result, labels: np.ndarray, predictions: np.ndarray, task: int = -1) -> np.ndarray:
    """What each test image of the tasks so far earns after `task`. Their mean is the run's accuracy then."""
    scenario, learnt = SCENARIOS[run.scenario], range(len(run.task_sizes))[task] + 1
    task_of = scenario.task_of(run.split, labels)
    seen = (task_of >= 0) & (task_of < learnt)
    earned = 100.0 * (predictions[task] == labels)[seen]
    if scenario.score != "avg_acc":
        return earned
    return earned * len(earned) / learnt / np.bincount(task_of[seen])[task_of[seen]]


def paired_gap(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> Gap:
    """Each holds the `credits` of one run for each seed. Both are resampled on the same images."""
    differences = np.subtract(first, second)
    seeds, images = differences.shape
    generator, points = np.random.default_rng(0), float(differences.mean())
    # One made-up image for each side (Bonett and Price, 2012) keeps a handful of wins from seeming certain.
    values, counts = np.unique([*differences.mean(axis=0).round(2), -100, 100], return_counts=True)
    draws = generator.multinomial(images + 2, counts / (images + 2), RESAMPLES) @ values / (images + 2)
    if seeds > 1:
        # Resampling two or three seeds would understate their spread, so it is drawn from Student's t.
        draws += generator.standard_t(seeds - 1, RESAMPLES) * stdev(differences.mean(axis=1)) / seeds**0.5
    low, high = np.percentile(draws, [2.5, 97.5]).tolist()
    return Gap(points, min(low, points), max(high, points), images, seeds)
