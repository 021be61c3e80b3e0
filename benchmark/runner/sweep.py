"""A run that chooses its rates: trials scored on validation images, then one test of the best."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from clbench.errors import DivergedError, RunError
from clbench.files import write_text
from clbench.learning import distributed
from clbench.learning.checkpoints import Checkpoints, discard_states
from clbench.learning.method import Method
from clbench.learning.rate_sweep import RateSweep
from clbench.learning.state import capture, restore
from clbench.results.metrics import accuracy_matrix, count_per_task, summarise
from clbench.results.ranking import describe_settings
from clbench.results.schema import Sweep, Trial
from clbench.runner.evaluate import logits_for
from clbench.runner.loop import Run, build_method

OUTCOME_FILE = "outcome.json"

Candidate = dict[str, float]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """Of one training, which may have served several candidates at once."""

    scores: list[float | None]
    error: str | None
    meter: dict[str, Any]
    steps_taken: int


class TrialRun(Run):
    """Trains for its candidates and keeps the state after every task. It is given no test images."""

    def __init__(self, parent: Run, candidates: Sequence[Candidate], folder: Path) -> None:
        self.candidates = candidates
        spec = replace(parent.spec, configuration=parent.spec.configuration.at(candidates[0]))
        checkpoints = Checkpoints(folder, replace(parent.checkpoints.policy, keep=True))
        super().__init__(spec, parent.device, checkpoints, parent.feature_folder, parent.journal)
        self.resident_train = parent.resident_train
        assert self.stream.validation is not None
        self.stream = replace(self.stream, test=self.stream.validation)

    def _build(self) -> Method:
        method = build_method(self.spec)
        if isinstance(method, RateSweep) and len(self.candidates) > 1:
            method._spread([candidate["lr"] for candidate in self.candidates])
        return method

    def score(self, index: int) -> None:
        """Only the end decides."""

    def only(self, candidate: int) -> AbstractContextManager[None]:
        return self.method._only(candidate) if isinstance(self.method, RateSweep) else nullcontext()

    def outcome(self) -> Outcome:
        try:
            self.learn_all()
            scores, error = [*self._validation_scores()], None
        except DivergedError as divergence:
            scores, error = [None] * len(self.candidates), str(divergence)
        return Outcome(scores, error, self.meter.state(), self.steps_taken)

    def _validation_scores(self) -> Iterator[float | None]:
        images, tasks = self.stream.test, len(self.split.tasks)
        for candidate in range(len(self.candidates)):
            with self.only(candidate):
                logits = logits_for(self.context(len(self.stages) - 1), images).float().numpy()
            accuracy = accuracy_matrix(
                self.split, images.labels, np.tile(self._predict(logits, images.labels), (tasks, 1))
            )
            metrics = summarise(accuracy, count_per_task(self.split, images.labels))
            yield metrics.score(self.spec.setup.benchmark.scenario)


class SweptRun(Run):
    """To learn a task is to take the best trial's state after it: there is no refit."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        candidates, config = self.spec.configuration.candidates(), self.spec.config
        # Clipping would tie the heads' steps to each other.
        together = isinstance(self.method, RateSweep) and not getattr(config, "clip_norm", 0)
        self._groups = [candidates] if together and "beta" not in candidates[0] else [[c] for c in candidates]
        self._outcomes: list[Outcome] = []
        self._shared_folder: Path | None = None

    def share_training(self, folder: Path) -> None:
        """Each trial's, because another split may choose another."""
        self._shared_folder = folder

    def learn_all(self) -> None:
        for number, group in enumerate(self._groups):
            self._outcomes.append(distributed.from_main(self._stored_outcome(number)) or self._try(number))
            if len(group) > 1 and self._outcomes[-1].error:
                # One rate's divergence stopped them all, so each gets a training of its own.
                self._groups += [[candidate] for candidate in group]
            self._drop_states(keep=self._best())
        best = self._best()
        self._charge_trials()
        if best is None:
            raise RunError(f"Every trial of the sweep diverged. {self._outcomes[-1].error}")
        self._winner, self._candidate = self._trial(best[0]), best[1]
        chosen = self._groups[best[0]][best[1]]
        log.info("  chosen on validation images: %s", describe_settings(dict(chosen)))
        self.method = self._placed(
            build_method(replace(self.spec, configuration=self.spec.configuration.at(chosen)))
        )
        super().learn_all()

    def learn(self, index: int) -> None:
        saved = self._winner.checkpoints.load_task(index)
        if saved is None:
            # That checkpoint is damaged, so the trial is trained again.
            discard_states(self._winner.checkpoints.folder)
            self._winner = TrialRun(self, self._winner.candidates, self._winner.checkpoints.folder)
            self._winner.learn_all()
            return self.learn(index)
        winner = self._winner
        restore(winner.method, saved["method"], self.device)
        with winner.only(self._candidate):
            restore(self.method, capture(winner.method), self.device)

    def scores(self, *, complete: bool) -> dict[str, Any]:
        trials = [
            Trial(
                settings=candidate,
                score=score,
                seconds=round(outcome.meter["seconds"] / len(group), 2),
                error=outcome.error,
            )
            for group, outcome in zip(self._groups, self._outcomes, strict=False)
            for candidate, score in zip(group, outcome.scores, strict=True)
            if len(group) == 1 or not outcome.error
        ]
        best, held_out = self._best(), self.stream.validation
        chosen = self._groups[best[0]][best[1]] if best and complete else {}
        sweep = Sweep(trials=trials, chosen=chosen, validation_images=len(held_out or ()))
        return super().scores(complete=complete) | {"sweep": sweep}

    @property
    def steps_taken(self) -> int:
        return sum(outcome.steps_taken for outcome in self._outcomes)

    def _folder(self, number: int) -> Path:
        return self.checkpoints.folder / f"trial-{number}"

    def _trial(self, number: int) -> TrialRun:
        trial = TrialRun(self, self._groups[number], self._folder(number))
        if self._shared_folder:
            trial.share_training(self._shared_folder / self._folder(number).name)
        return trial

    def _stored_outcome(self, number: int) -> Outcome | None:
        with suppress(OSError, ValueError, TypeError):
            return Outcome(**json.loads((self._folder(number) / OUTCOME_FILE).read_bytes()))
        return None

    def _try(self, number: int) -> Outcome:
        self.journal.trial = number
        outcome = self._trial(number).outcome()
        self.journal.write("validation", candidates=self._groups[number], scores=outcome.scores)
        self.journal.trial = None
        if distributed.is_main():
            write_text(self._folder(number) / OUTCOME_FILE, json.dumps(asdict(outcome)))
        for candidate, score in zip(self._groups[number], outcome.scores, strict=True):
            verdict = "diverged" if score is None else f"{score:.1f}% on validation images"
            log.info("  %s: %s", describe_settings(dict(candidate)), verdict)
        return outcome

    def _best(self) -> tuple[int, int] | None:
        """The training and the candidate within it. The earlier wins a tie."""
        scored = {
            (number, place): score
            for number, outcome in enumerate(self._outcomes)
            for place, score in enumerate(outcome.scores)
            if score is not None
        }
        return max(scored, key=scored.__getitem__, default=None)

    def _drop_states(self, keep: tuple[int, int] | None) -> None:
        for number in range(len(self._outcomes)):
            if keep is None or number != keep[0]:
                discard_states(self._folder(number))

    def _charge_trials(self) -> None:
        self.meter.restore(self._outcomes[0].meter)
        for outcome in self._outcomes[1:]:
            self.meter.add(outcome.meter)
