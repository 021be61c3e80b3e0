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

    @property
    def is_above_zero(self) -> bool:
        return self.margin is not None and self.mean - self.margin > 0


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


def verdict(rows: Mapping[str, Mapping[int, float]], unit: str) -> str:
    """`rows` holds each method's score by seed, best first. A winner must be clear of every other."""
    if len(rows) < 2:
        return ""
    (leader, scores), *others = rows.items()
    differences = {label: paired_difference(scores, other) for label, other in others}
    unclear = [label for label, found in differences.items() if not (found and found.is_above_zero)]
    if not unclear:
        label, found = next(iter(differences.items()))
        assert found is not None
        return (
            f"{leader} is ahead of every other ranked method: of {label} by {found.mean:.1f} ± "
            f"{found.margin:.1f} {unit} over {found.count} shared seeds."
        )
    named = ", ".join(unclear[:4]) + (f" and {len(unclear) - 4} more" if len(unclear) > 4 else "")
    return f"No winner: the seeds do not separate {leader} from {named}."
