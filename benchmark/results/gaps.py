"""The gaps between the rows of a table, judged by the bootstrap of `clbench compare`."""

from collections.abc import Mapping, Sequence
from math import inf
from statistics import fmean

import numpy as np

from clbench.results.bootstrap import Gap, credits, mean_gap
from clbench.results.intervals import paired_difference
from clbench.results.ranking import Entry
from clbench.results.rounding import interval_end, rounded
from clbench.results.schema import Result
from clbench.results.store import PREDICTIONS_FILE, is_whole, read_predictions

MAX_NAMED = 4
NO_WINNER = "No winner"

Rival = Sequence[Entry]
"""One method's row on each benchmark of a table."""


class Gaps:
    """Reads each run's predictions once, and resamples each pair of rows once."""

    def __init__(self) -> None:
        self._credits: dict[object, np.ndarray | None] = {}
        self._gaps: dict[object, Gap | None] = {}

    def between(self, first: Rival, second: Rival, *, relative: bool = False) -> Gap | None:
        """First less second, on the seeds that both ran everywhere. None if there is no such seed.

        It is in points of accuracy, or with `relative` in points of the score relative to scratch.
        """
        key = (
            relative,
            *(tuple(_key(run) for entry in rival for run in entry.runs) for rival in (first, second)),
        )
        if key not in self._gaps:
            weights = [100 / entry.scratch if relative and entry.scratch else 1 for entry in first]
            self._gaps[key] = self._gap(first, second, weights)
        return self._gaps[key]

    def verdict(self, rivals: Mapping[str, Rival], *, relative: bool = False) -> str:
        """`rivals` are by label, best first. A winner must be clear of every other."""
        if len(rivals) < 2:
            return ""
        (leader, best), *others = rivals.items()
        gaps = {label: self.between(best, other, relative=relative) for label, other in others}
        unclear = [label for label, gap in gaps.items() if not (gap and gap.low > 0)]
        if unclear:
            named = ", ".join(unclear[:MAX_NAMED]) + f" and {len(unclear) - MAX_NAMED} more" * (
                len(unclear) > MAX_NAMED
            )
            text = f"{NO_WINNER}: noise could explain the lead of {leader} over {named}."
            text += " Its lead over the other ranked methods is more than noise." * (len(unclear) < len(gaps))
        else:
            label, second = others[0]
            text = f"{leader} is ahead of every other ranked method by more than noise."
            if not relative:
                text += f" {describe(leader, label, self.between(best, second), judged=False)}"
        text += " That is judged on the mean relative score, and “vs. first” on the mean accuracy." * relative
        if any(gap and gap.seeds == 1 and gap.images for gap in gaps.values()):
            text += " Where two rows share one seed, only the choice of test images counts as noise."
        return text

    def _gap(self, first: Rival, second: Rival, weights: Sequence[float]) -> Gap | None:
        seeds = sorted(set.intersection(*(set(entry.seeds) for entry in (*first, *second))))
        if not seeds:
            return None
        differences = [self._differences(one, other, seeds) for one, other in zip(first, second, strict=True)]
        if len(known := [part for part in differences if part is not None]) == len(differences):
            runs = [entry.runs[0] for entry in first]
            return mean_gap(known, weights, [run.test_images or run.fingerprints.data for run in runs])
        # Without predictions, only the seeds show noise.
        ours, theirs = (
            {
                seed: fmean(w * entry.by_seed[seed] for entry, w in zip(rival, weights, strict=True))
                for seed in seeds
            }
            for rival in (first, second)
        )
        found = paired_difference(ours, theirs)
        assert found is not None
        margin = inf if found.margin is None else found.margin
        return Gap(found.mean, found.mean - margin, found.mean + margin, 0, len(seeds))

    def _differences(self, first: Entry, second: Entry, seeds: Sequence[int]) -> np.ndarray | None:
        found = [
            self._credits_of(run) for entry in (first, second) for run in entry.runs if run.seed in seeds
        ]
        known = [earned for earned in found if earned is not None]
        if len(known) < len(found) or len({len(earned) for earned in known}) > 1:
            return None
        return np.subtract(known[: len(seeds)], known[len(seeds) :])

    def _credits_of(self, run: Result) -> np.ndarray | None:
        if _key(run) not in self._credits:
            folder = run.origin.folder
            whole = folder and is_whole(folder / PREDICTIONS_FILE)
            self._credits[_key(run)] = credits(run, *read_predictions(folder)) if folder and whole else None
        return self._credits[_key(run)]


def describe(first: str, second: str, gap: Gap | None, *, judged: bool = True, of: str = "accuracy") -> str:
    """A gap of `first` less `second`, as a sentence."""
    if gap is None:
        return f"{first} and {second} share no seed, so they cannot be compared."
    if gap.points < 0:
        return describe(second, first, -gap, judged=judged, of=of)
    text = f"{first} leads {second} by {rounded(gap.points)} points of {of}"
    if gap.high == inf:
        return f"{text}, on one seed. Without predictions, the noise is unknown."
    seeds = "one seed" if gap.seeds == 1 else f"{gap.seeds} seeds"
    text += f" (95% interval {interval_end(gap.low)} to {interval_end(gap.high)}, on {seeds})."
    real = " That is more than noise" + (" from the test images." if gap.seeds == 1 else ".")
    return text + (real if gap.is_real else " That could be noise.") * judged


def _key(run: Result) -> object:
    return run.id, run.origin.folder
