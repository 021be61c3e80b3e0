"""Whether the gap between two methods is more than noise, from their predictions on the same test images."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import isfinite
from statistics import stdev

import numpy as np

from clbench.protocol.scenarios.base import SCENARIOS
from clbench.results.rounding import interval_end, signed
from clbench.results.schema import Result

RESAMPLES = 10_000


@dataclass(frozen=True)
class Gap:
    """In points of accuracy, with its 95% interval. That is unbounded where nothing shows the noise."""

    points: float
    low: float
    high: float
    images: int
    seeds: int = 1

    @property
    def is_real(self) -> bool:
        return self.low > 0 or self.high < 0

    def __str__(self) -> str:
        if not isfinite(self.low):
            return signed(self.points)
        return f"{signed(self.points)} ({interval_end(self.low, '+')} to {interval_end(self.high, '+')})"

    def __neg__(self) -> "Gap":
        return replace(self, points=-self.points, low=-self.high, high=-self.low)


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
    return mean_gap([np.subtract(first, second)], [1.0])


def mean_gap(
    differences: Sequence[np.ndarray], weights: Sequence[float], test_sets: Sequence[str] = ()
) -> Gap:
    """Over several benchmarks. Each array is seeds x images. Those of one test set are resampled together."""
    alike = defaultdict(list)
    for at, part in enumerate(differences):
        alike[test_sets[at] if test_sets else at, part.shape].append(at)
    generator, by_seed, draws = np.random.default_rng(0), np.zeros(len(differences[0])), np.zeros(RESAMPLES)
    for members in alike.values():
        own = [weights[at] for at in members]
        part = np.average([differences[at] for at in members], axis=0, weights=own)
        by_seed += sum(own) / len(weights) * part.mean(axis=1)
        draws += sum(own) / len(weights) * _resampled(part.mean(axis=0), generator)
    seeds, points = len(by_seed), float(by_seed.mean())
    if seeds > 1:
        # Resampling two or three seeds would understate their spread, so it is drawn from Student's t.
        draws += generator.standard_t(seeds - 1, RESAMPLES) * stdev(by_seed) / seeds**0.5
    low, high = np.percentile(draws, [2.5, 97.5]).tolist()
    return Gap(points, min(low, points), max(high, points), sum(shape[1] for _, shape in alike), seeds)


def _resampled(by_image: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    # One made-up image for each side (Bonett and Price, 2012) keeps a handful of wins from seeming certain.
    values, counts = np.unique(np.append(by_image.round(2), [-100, 100]), return_counts=True)
    images = counts.sum()
    return generator.multinomial(images, counts / images, RESAMPLES) @ values / images
