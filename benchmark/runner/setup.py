"""A benchmark as the user asked for it, joined to its backbone and data on this machine."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from clbench.backbones.info import BackboneInfo
from clbench.backbones.locate import BackboneSource
from clbench.data.classes import some_of
from clbench.data.dataset import Dataset, SplitName, count_shared, warn_of_overlap
from clbench.data.images import ImageSet
from clbench.errors import InputError
from clbench.files import fingerprint
from clbench.protocol.benchmark import Benchmark, Pipeline
from clbench.protocol.settings import Settings, as_plain, resolve
from clbench.protocol.splits import Split, split_for
from clbench.runner.method_loader import LoadedMethod

VALIDATION_SHARE = 0.2
# Official sets hold a few duplicates: CIFAR-100 has 10 in 10,000.
TOLERATED_OVERLAP = 0.1

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stream:
    """The images of one run, in the order its seed gives."""

    split: Split
    train: ImageSet
    test: ImageSet


@dataclass(eq=False)
class Setup:
    benchmark: Benchmark
    overrides: dict[str, Any]
    """All that makes the runs custom."""
    backbone_name: str
    backbone_info: BackboneInfo
    limit: int | None = None
    evaluated_on: Literal["test", "validation"] = "test"
    first_tasks: int | None = None
    located_backbone: BackboneSource | None = field(default=None, repr=False)
    located_data: Dataset | None = field(default=None, repr=False)

    @property
    def backbone(self) -> BackboneSource:
        assert self.located_backbone is not None
        return self.located_backbone

    @property
    def dataset(self) -> Dataset:
        assert self.located_data is not None
        return self.located_data

    @property
    def architecture(self) -> str:
        """Without the weights, as in a dry run, the name is the best guide."""
        return (
            self.backbone.architecture if self.located_backbone else self.backbone_info.name.partition(".")[0]
        )

    @cached_property
    def pipeline(self) -> Pipeline:
        return self.benchmark.input.for_backbone(
            self.backbone.image_size, self.backbone.mean, self.backbone.std
        )

    def mark_custom(self, reason: str) -> None:
        log.warning("%s Runs on %s are marked custom.", reason, self.benchmark.name)
        self.overrides["data"] = f"{self.overrides.get('data', '')} {reason}".strip()

    def per_class(self, split: SplitName) -> int | None:
        fixed = self.benchmark.train_per_class if split == "train" else self.benchmark.test_per_class
        return min(filter(None, (fixed, self.limit)), default=None)

    def config_for(self, method: LoadedMethod, settings: Mapping[str, Any]) -> Settings:
        recipe = self.benchmark.recipe_for(
            method.base_name, self.architecture, self.backbone_info.pretraining
        )
        if method.cls.starts_from == "random":
            recipe = self.benchmark.scratch_recipe_for(self.architecture)
        return resolve(method.cls.Config, recipe, settings)

    def changed_settings(self, method: LoadedMethod, config: Settings) -> dict[str, Any]:
        try:
            defaults = as_plain(self.config_for(method, {}))
        except InputError:
            return as_plain(config)
        return {key: value for key, value in as_plain(config).items() if value != defaults.get(key)}

    @cached_property
    def images(self) -> tuple[ImageSet, ImageSet]:
        """What is learnt from, and what is scored. For tuning, both come from the training data."""
        train = self._load("train")
        if self.evaluated_on == "validation":
            return train.split_off(VALIDATION_SHARE)
        test = self._load("test")
        if self.dataset.is_own:
            warn_of_overlap(train, test)
        elif (shared := count_shared(train, test)) > max(1, TOLERATED_OVERLAP * len(test)):
            self.mark_custom(f"{shared:,} of the {len(test):,} test images are also training images.")
        return train, test

    @cached_property
    def data_fingerprint(self) -> str:
        return fingerprint([part.fingerprint for part in self.images])

    def stream(self, seed: int) -> Stream:
        split = split_for(self.benchmark, len(self.dataset.class_names), seed)
        if self.first_tasks is not None:
            split = split.first(self.first_tasks)
        train, test = (part.of_classes(split.class_order) for part in self.images)
        if empty := sorted(set(split.class_order) - set(train.labels.tolist())):
            raise InputError(
                f"{self.dataset.location} has no training images of {self._names(empty)}. "
                "Add some, or remove the class."
            )
        for number, classes in enumerate(split.tasks, 1):
            if not np.isin(split.official(classes), test.labels).any():
                raise InputError(
                    f"With seed {seed}, task {number} of {self.benchmark.name} "
                    f"({self._names(split.official(classes))}) has no {self.evaluated_on} images, so it "
                    "cannot be scored. Add images, or use fewer tasks."
                )
        return Stream(split, train, test)

    def _load(self, split: SplitName) -> ImageSet:
        pipeline = self.benchmark.input if self.benchmark.input.image_size else self.pipeline
        images, count = self.dataset.load(split, pipeline.stored_side), self.per_class(split)
        return images if count is None else images.first_per_class(count)

    def _names(self, labels: Sequence[int]) -> str:
        return some_of([self.dataset.class_names[label] for label in labels])
