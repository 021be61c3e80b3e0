"""A benchmark as the user asked for it, joined to its backbone and data on this machine."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch

from clbench.backbones.info import BackboneInfo
from clbench.backbones.locate import BackboneSource
from clbench.data.classes import some_of
from clbench.data.dataset import Dataset, SplitName, is_among
from clbench.data.images import ImageSet
from clbench.errors import InputError
from clbench.files import fingerprint
from clbench.plugins.loader import LoadedMethod
from clbench.protocol.access import StartsFrom
from clbench.protocol.benchmark import Benchmark, Pipeline
from clbench.protocol.configuration import Configuration, differences
from clbench.protocol.execution import Execution
from clbench.protocol.scenarios.base import SCENARIOS, Scenario
from clbench.protocol.settings import resolve, yielding_keys
from clbench.protocol.splits import Split
from clbench.protocol.stream import Stream
from clbench.runner.framing import with_best_framing
from clbench.runner.image_checks import warn_of_contents

VALIDATION_SHARE = 0.2
# Official sets hold a few duplicates: CIFAR-100 has 10 in 10,000.
TOLERATED_OVERLAP = 0.1

log = logging.getLogger(__name__)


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
    execution: Execution = field(default_factory=Execution)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    given: dict[str, str] = field(default_factory=dict)
    """The options that name its data and weights, as they were typed."""
    only_for: frozenset[str] | None = None
    """The methods that run on it, if not all."""
    probes: Sequence["Setup"] = ()
    models_to_save: frozenset[str] = frozenset()
    """The methods whose runs keep their models."""
    requires_models: bool = False
    """Whether a finished run without its model is trained again."""
    _streams: dict[int, Stream] = field(default_factory=dict, repr=False)

    @property
    def scenario(self) -> Scenario:
        return SCENARIOS[self.benchmark.scenario]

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

    def is_for(self, method: LoadedMethod) -> bool:
        return self.only_for is None or method.name in self.only_for

    def mark_custom(self, reason: str) -> None:
        log.warning("%s Runs on %s are marked custom.", reason, self.benchmark.name)
        self.overrides["data"] = f"{self.overrides.get('data', '')} {reason}".strip()

    def per_class(self, split: SplitName) -> int | None:
        fixed = {"train": self.benchmark.train_per_class, "test": self.benchmark.test_per_class}.get(split)
        return min(filter(None, (fixed, self.limit)), default=None)

    def configure(self, method: LoadedMethod, settings: Mapping[str, Any]) -> Configuration:
        """The sweep takes over those of its keys that neither --set nor the method's own recipe fixes."""
        benchmark, config = self.benchmark, method.cls.Config
        free = (
            yielding_keys(config)
            - settings.keys()
            - benchmark.own_recipe(method.base_name, self.architecture, self.pretraining).keys()
        )
        grid = {"lr": benchmark.rates, "beta": benchmark.betas}
        sweep = {key: tuple(dict.fromkeys(values)) for key, values in grid.items() if values and key in free}
        # A recipe cannot change a method's plain defaults, but its own authors can.
        published = benchmark.published_settings(method.base_name).settings
        plain = {key: value for key, value in published.items() if key not in yielding_keys(config)}
        return Configuration(resolve(config, self._recipe(method, settings), plain | dict(settings)), sweep)

    def _recipe(self, method: LoadedMethod, settings: Mapping[str, Any]) -> dict[str, Any]:
        if method.cls.starts_from == StartsFrom.RANDOM:
            return self.benchmark.scratch_recipe_for(self.architecture)
        return self.benchmark.recipe_for(method.base_name, self.architecture, self.pretraining)

    @property
    def pretraining(self) -> str:
        return self.backbone_info.pretraining

    def changed_settings(self, method: LoadedMethod, chosen: Configuration) -> dict[str, Any]:
        return differences(chosen, lambda: self.configure(method, {}))

    @cached_property
    def images(self) -> tuple[ImageSet, ImageSet]:
        """What is learnt from, and what is scored. For tuning, both come from the training data."""
        train = self._load("train")
        if self.evaluated_on == "validation":
            self._warn_of_own_images({"train": train})
            return self._apart(*train.split_off(VALIDATION_SHARE))
        test = self._load("test")
        self._warn_of_own_images({"train": train, "test": test})
        train, test = self._apart(train, test)
        if (shared := is_among(test.digests, train.digests).sum()) > max(1, TOLERATED_OVERLAP * len(test)):
            self.mark_custom(f"{shared:,} of the {len(test):,} test images are also training images.")
        return train, test

    def _apart(self, train: ImageSet, scored: ImageSet) -> tuple[ImageSet, ImageSet]:
        """A built-in data set keeps its official test images, which published figures rest on."""
        if self.has_own_images and (shared := is_among(scored.digests, train.digests)).any():
            log.warning("Left out test images that are also training images (%s).", f"{shared.sum():,}")
            return train, scored.select(~shared)
        return train, scored

    @property
    def has_own_images(self) -> bool:
        return any(Path(name).is_absolute() for name in self.benchmark.datasets)

    @cached_property
    def framed_pipeline(self) -> Pipeline:
        """What the run uses. Unlike `pipeline`, it may have to look at the images."""
        if not self.benchmark.auto_crop:
            return self.pipeline
        return with_best_framing(self.pipeline, self._load("train"), self.backbone, self.device)

    def _warn_of_own_images(self, loaded: Mapping[SplitName, ImageSet]) -> None:
        if self.dataset.is_own:
            warn_of_contents(self.dataset, loaded)

    @cached_property
    def _learnt_and_held_out(self) -> tuple[ImageSet, ImageSet | None]:
        train, share = self.images[0], self.benchmark.validation_share
        if not share:
            return train, None
        return (
            (train, self._load("val"))
            if "val" in self.dataset.splits
            else self._apart(*train.split_off(share))
        )

    @cached_property
    def data_fingerprint(self) -> str:
        parts = [*self._learnt_and_held_out, self.images[1]]
        return fingerprint([part.fingerprint for part in parts if part is not None])

    def stream(self, seed: int) -> Stream:
        if seed not in self._streams:
            self._streams[seed] = self._new_stream(seed)
        return self._streams[seed]

    def _new_stream(self, seed: int) -> Stream:
        split = self.benchmark.split(len(self.dataset.label_names), seed)
        if self.first_tasks is not None:
            split = split.first(self.first_tasks)
        train, held_out = self._learnt_and_held_out
        train, test = (part.of_classes(split.class_order) for part in (train, self.images[1]))
        empty = sorted(set(split.class_order) - set(train.labels.tolist()))
        if empty and (self.scenario.needs_every_class or not len(train)):
            raise InputError(
                f"{self.dataset.location} has no training images of {self._names(empty)}. "
                "Add some, or remove the class."
            )
        if self.scenario.by_domain and (
            lacking := [label for label in split.official(split.tasks[0]) if label in empty]
        ):
            raise InputError(
                f"The first domain must have every class, but there are no training images of "
                f"{self._names(lacking)}. Add some, or start with another domain: "
                "--override domain_order=NAME,NAME."
            )
        self._require_every_task(split, seed, train, "training")
        self._require_every_task(split, seed, test, self.evaluated_on)
        validation = None if held_out is None else held_out.of_classes(split.class_order)
        return Stream(self.scenario, split, train, test, validation)

    def require_validation(self, seed: int) -> None:
        stream = self.stream(seed)
        assert stream.validation is not None
        try:
            self._require_every_task(stream.split, seed, stream.validation, "validation")
        except InputError as error:
            raise InputError(
                f"{error} A sweep needs two training images of a class; --set lr=RATE needs none."
            ) from None

    @property
    def stored_side(self) -> int:
        return (self.benchmark.input if self.benchmark.input.image_size else self.pipeline).stored_side

    def _load(self, split: SplitName) -> ImageSet:
        images, count = self.dataset.load(split, self.stored_side), self.per_class(split)
        return images if count is None else images.first_per_class(count)

    def _require_every_task(self, split: Split, seed: int, images: ImageSet, purpose: str) -> None:
        task_of = self.scenario.task_of(split, images.labels)
        for number, classes in enumerate(split.tasks, 1):
            if number - 1 not in task_of:
                raise InputError(
                    f"With seed {seed}, task {number} of {self.benchmark.name} "
                    f"({self._names(split.official(classes))}) has no {purpose} images, so it "
                    f"cannot be {'learnt' if purpose == 'training' else 'scored'}. "
                    "Add images, or use fewer tasks."
                )

    def _names(self, labels: Sequence[int]) -> str:
        names = self.dataset.label_names
        return some_of([names[label] for label in labels])


def with_probes(setups: Sequence[Setup]) -> list[Setup]:
    return [member for setup in setups for member in (setup, *setup.probes)]
