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
from clbench.learning.device_images import ResidentImages
from clbench.learning.method import Method
from clbench.learning.method_state import LoadedWeights
from clbench.learning.rate_sweep import RateSweep
from clbench.learning.state import capture, restore
from clbench.results.metrics import accuracy_matrix, count_per_task, summarise
from clbench.results.ranking import describe_settings
from clbench.results.schema import Sweep, Trial
from clbench.runner.loop import Run, build_with_weights
from clbench.runner.search import Candidate, Search
from clbench.runner.spec import RunSpec

OUTCOME_FILE = "outcome.json"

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

    def __init__(self, swept: Run, candidates: Sequence[Candidate], number: int) -> None:
        self.candidates, folder = candidates, _folder(swept, number)
        spec = replace(swept.spec, configuration=swept.spec.configuration.at(candidates[0]))
        checkpoints = Checkpoints(folder, replace(swept.checkpoints.policy, keep=True))
        super().__init__(spec, swept.device, checkpoints, swept.feature_folder, swept.journal)
        # Each trial's is shared, because another split may choose another.
        self.shared_folder = swept.spec.shared_training and swept.spec.shared_training / folder.name
        assert self.stream.validation is not None
        self.stream = replace(self.stream, test=self.stream.validation)
        self.resident_train = swept.resident_train
        self.resident_test = ResidentImages(self.stream.test, self.device)

    def _build(self) -> tuple[Method, LoadedWeights]:
        method, loaded = build_with_weights(self.spec)
        if isinstance(method, RateSweep) and len(self.candidates) > 1:
            method._spread([candidate["lr"] for candidate in self.candidates])
        return method, loaded

    def score(self, index: int) -> None:
        """Only the end decides."""

    def only(self, candidate: Candidate) -> AbstractContextManager[None]:
        place = self.candidates.index(candidate)
        return self.method._only(place) if isinstance(self.method, RateSweep) else nullcontext()

    def outcome(self) -> Outcome:
        try:
            self.learn_all()
            scores, error = list(map(self._validation_score, self.candidates)), None
        except DivergedError as divergence:
            scores, error = [None] * len(self.candidates), str(divergence)
        return Outcome(scores, error, self.meter.state(), self.steps_taken)

    def _validation_score(self, candidate: Candidate) -> float | None:
        stream, tasks = self.stream, len(self.split.tasks)
        with self.only(candidate):
            rows = np.tile(self.predict(len(self.tasks) - 1)[-1], (tasks, 1))
        accuracy = accuracy_matrix(stream.test_tasks, stream.test.labels, rows)
        return summarise(accuracy, count_per_task(stream.test_tasks, tasks)).score(stream.scenario.name)


class SweptRun(Run):
    """To learn a task is to take the best trial's state after it: there is no refit."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.search = Search(self.spec.configuration.candidates(), together=sweeps_at_once(self.spec))
        self.shared_folder = None
        self._outcomes: list[Outcome] = []

    def learn_all(self) -> None:
        self.search.run(self._train)
        self.meter.restore(self._outcomes[0].meter)
        for outcome in self._outcomes[1:]:
            self.meter.add(outcome.meter)
        best, number = self.search.best, self.search.best_training
        if best is None or number is None:
            raise RunError(f"Every trial of the sweep diverged. {self._outcomes[-1].error}")
        log.info("  chosen on validation images: %s", describe_settings(best.settings))
        self._chosen, self._number, self._winner = best.settings, number, self._trial(number)
        chosen = replace(self.spec, configuration=self.spec.configuration.at(best.settings))
        self._adopt(*build_with_weights(chosen))
        super().learn_all()

    def learn(self, index: int) -> None:
        while (saved := self._winner.checkpoints.load_task(index)) is None:
            # That checkpoint is damaged, so the trial is trained again.
            discard_states(self._winner.checkpoints.folder)
            self._winner = self._trial(self._number)
            self._winner.learn_all()
        self._winner.state.restore(saved["method"], self.device)
        if len(self._winner.candidates) == 1:
            return self.state.restore(saved["method"], self.device)
        with self._winner.only(self._chosen):
            restore(self.method, capture(self._winner.method), self.device)

    def scores(self, *, complete: bool) -> dict[str, Any]:
        chosen, held_out = self._chosen if complete else {}, self.stream.validation
        sweep = Sweep(trials=self.search.trials, chosen=chosen, validation_images=len(held_out or ()))
        return super().scores(complete=complete) | {"sweep": sweep}

    @property
    def steps_taken(self) -> int:
        return sum(outcome.steps_taken for outcome in self._outcomes)

    def _trial(self, number: int) -> TrialRun:
        return TrialRun(self, self.search.trainings[number], number)

    def _train(self, numbers: range) -> Iterator[list[Trial]]:
        for number in numbers:
            outcome = distributed.from_main(self._stored_outcome(number)) or self._try(number)
            self._outcomes.append(outcome)
            seconds = round(outcome.meter["seconds"] / len(outcome.scores), 2)
            yield [
                Trial(settings=candidate, score=score, seconds=seconds, error=outcome.error)
                for candidate, score in zip(self.search.trainings[number], outcome.scores, strict=True)
            ]
            for beaten in set(range(number + 1)) - {self.search.best_training}:
                discard_states(_folder(self, beaten))

    def _stored_outcome(self, number: int) -> Outcome | None:
        with suppress(OSError, ValueError, TypeError):
            return Outcome(**json.loads((_folder(self, number) / OUTCOME_FILE).read_bytes()))
        return None

    def _try(self, number: int) -> Outcome:
        self.journal.trial = number
        outcome = self._trial(number).outcome()
        self.journal.write("validation", candidates=self.search.trainings[number], scores=outcome.scores)
        self.journal.trial = None
        if distributed.is_main():
            write_text(_folder(self, number) / OUTCOME_FILE, json.dumps(asdict(outcome)))
        return outcome


def sweeps_at_once(spec: RunSpec) -> bool:
    """Whether one training serves all candidates. Clipping would tie the heads' steps to each other."""
    clips = getattr(spec.config, "clip_norm", 0)
    return issubclass(spec.method.cls, RateSweep) and not clips and "beta" not in spec.configuration.sweep


def _folder(swept: Run, number: int) -> Path:
    return swept.checkpoints.folder / f"trial-{number}"
