"""95% intervals over seeds or test images, and differences between methods on shared seeds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev

FEW_TEST_IMAGES = 1000
"""With fewer, the choice of test images alone can move an accuracy by more than 3 points."""

_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Interval:
    mean: float
    margin: float | None
    """Half its width, by Student's t. One seed gives none."""
    count: int


def interval(values: Sequence[float]) -> Interval:
    if len(values) < 2:
        return Interval(fmean(values), None, len(values))
    from scipy.special import stdtrit

    margin = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values))
    return Interval(fmean(values), margin, len(values))


def wilson(accuracy: float, images: int) -> tuple[float, float]:
    """Wilson's score interval of a percentage. Unlike the normal one, it holds near 0 and 100."""
    share, weight = accuracy / 100, _Z**2 / images
    spread = math.sqrt(weight * max(0, share * (1 - share)) + weight**2 / 4)
    low, high = (100 * (share + weight / 2 + sign * spread) / (1 + weight) for sign in (-1, 1))
    return max(0, low), min(100, high)


def paired_difference(first: Mapping[int, float], second: Mapping[int, float]) -> Interval | None:
    """Pairing takes out what the class order does to both."""
    shared = sorted(first.keys() & second.keys())
    return interval([first[seed] - second[seed] for seed in shared]) if shared else None
