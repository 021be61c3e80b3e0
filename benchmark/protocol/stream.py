"""The images of one run, divided into tasks by its scenario and its seed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from clbench.data.images import ImageSet, Indices
from clbench.protocol.scenarios.base import Evaluation, Scenario, TaskSpec
from clbench.protocol.splits import Split

NOT_SEEN = -1
"""The prediction for an image whose task has not arrived yet."""


@dataclass(frozen=True)
class Stream:
    scenario: Scenario
    split: Split
    train: ImageSet
    test: ImageSet
    validation: ImageSet | None = None

    def tasks(self, sees: str, budget: int | None = None) -> list[TaskSpec]:
        return self.scenario.tasks(self.split, sees, budget)

    @cached_property
    def train_tasks(self) -> Indices:
        return self.scenario.task_of(self.split, self.train.labels)

    @cached_property
    def test_tasks(self) -> Indices:
        return self.scenario.task_of(self.split, self.test.labels)

    def training_images(self, tasks: range) -> tuple[ImageSet, Indices]:
        """With their labels as a method knows them."""
        images = self.train.select(np.isin(self.train_tasks, tasks))
        return images, self.scenario.method_labels(self.split, images.labels)

    def tested(self, evaluations: Sequence[Evaluation]) -> np.ndarray:
        """A mask of the test images."""
        return np.isin(self.test_tasks, [task for evaluation in evaluations for task in evaluation.tasks])

    def predict(self, evaluations: Sequence[Evaluation], logits: np.ndarray, given: np.ndarray) -> np.ndarray:
        """The official label chosen for each test image. `given` masks the images that have logits."""
        row = np.full(len(self.test), NOT_SEEN)
        for evaluation in evaluations:
            members, among = self.tested([evaluation]), evaluation.logits
            chosen = logits[members[given], among.start : among.stop].argmax(axis=1)
            row[members] = np.array(self.split.official(evaluation.answers or among))[chosen]
        return row
