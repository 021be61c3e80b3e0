"""The one search: candidates are trained, scored on validation images, and the best is chosen."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from clbench.results.ranking import describe_settings
from clbench.results.schema import Trial
from clbench.results.tuning import best_trial

Candidate = dict[str, Any]

log = logging.getLogger(__name__)


class Search:
    def __init__(self, candidates: Sequence[Candidate], *, together: bool = False) -> None:
        self.trainings = [list(candidates)] if together else [[candidate] for candidate in candidates]
        """The candidates that each training serves."""
        self._outcomes: list[list[Trial]] = []

    def run(self, train: Callable[[range], Iterable[list[Trial]]]) -> None:
        """`train` carries out the trainings with these numbers, and gives the trials of each in turn."""
        while waiting := range(len(self._outcomes), len(self.trainings)):
            for trials in train(waiting):
                if len(trials) > 1 and trials[0].error:
                    # One candidate's failure stopped them all, so each gets a training of its own.
                    self.trainings += [[trial.settings] for trial in trials]
                    trials = []
                self._outcomes.append(trials)
                for trial in trials:
                    verdict = "failed" if trial.score is None else f"{trial.score:.1f}% on validation images"
                    log.info("  %s: %s", describe_settings(trial.settings), verdict)

    @property
    def trials(self) -> list[Trial]:
        return [trial for trials in self._outcomes for trial in trials]

    @property
    def best(self) -> Trial | None:
        return best_trial(self.trials)

    @property
    def best_training(self) -> int | None:
        return next((number for number, trials in enumerate(self._outcomes) if self.best in trials), None)
