"""`--continue-from`: a saved model learns a folder of images as its next task."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from clbench.data.classes import some_of
from clbench.data.dataset import SplitName
from clbench.data.images import ImageSet
from clbench.data.own import own_dataset
from clbench.errors import InputError, Problems, raise_together
from clbench.files import file_digest
from clbench.learning.method import Need
from clbench.learning.method_state import MethodState
from clbench.learning.state import StateError
from clbench.models.learnt_images import LearntImages
from clbench.models.saved import SavedModel
from clbench.names import listed
from clbench.plugins.loader import LoadedMethod
from clbench.protocol.access import Sees
from clbench.protocol.configuration import Configuration
from clbench.protocol.registry import own_data_benchmark
from clbench.protocol.scenarios.base import TaskSpec
from clbench.protocol.settings import validated
from clbench.runner.request import RunRequest
from clbench.runner.setup import Setup
from clbench.runner.spec import RunSpec

_DECIDED_BY_THE_MODEL = (
    "suite",
    "benchmark",
    "tasks",
    "by_domain",
    "backbone",
    "stage_a",
    "overrides",
    "tuned",
)

log = logging.getLogger(__name__)


@dataclass(eq=False, kw_only=True)
class ContinuedSetup(Setup):
    model: SavedModel

    def configure(self, method: LoadedMethod, settings: Any) -> Configuration:
        """The settings that the model was trained with, unless --set changes them."""
        return Configuration(
            validated(method.cls.Config, self.model.card.config | dict(settings), "setting"), {}
        )

    @property
    def new_classes(self) -> range:
        return range(len(self.model.card.classes), len(self.dataset.class_names))

    @cached_property
    def revisited(self) -> list[str]:
        labels = set(self.images[0].labels.tolist())
        return [name for label, name in enumerate(self.model.card.classes) if label in labels]

    def _load(self, split: SplitName) -> ImageSet:
        """Without the images that the model has trained on."""
        images = self.dataset.load(split, self.stored_side)
        if (learnt := self.model.learnt.among(images, self.dataset, split)).any():
            kind = "training" if split == "train" else "test"
            log.warning("Left out %s images that the model has trained on (%s).", kind, f"{learnt.sum():,}")
        if learnt.all():
            raise InputError(
                f"The model has already trained on all {split} images of {self.dataset.location}. "
                "Give --data new images."
            )
        unlearnable = sorted(set(self.new_classes) - set(images.labels[~learnt].tolist()))
        if split == "train" and unlearnable:
            raise InputError(
                f"The model has learnt all images of {self._names(unlearnable)} under another class. "
                "Give the class its earlier name, or remove it."
            )
        images, count = images.select(~learnt), self.per_class(split)
        return images if count is None else images.first_per_class(count)


@dataclass(frozen=True, eq=False)
class ContinuedSpec(RunSpec):
    setup: ContinuedSetup

    @cached_property
    def tasks(self) -> list[TaskSpec]:
        return [replace(task, classes=self.setup.new_classes) for task in self.stream.tasks(Sees.CURRENT)]

    @property
    def earlier_tasks(self) -> int:
        return self.setup.model.card.tasks

    @property
    def classes_per_task(self) -> tuple[int, ...]:
        return (len(self.setup.new_classes) + len(self.setup.revisited),)

    @property
    def reloads_weights(self) -> bool:
        return False

    @property
    def notes(self) -> list[str]:
        names, tested = self.setup.dataset.class_names, set(self.stream.test.labels.tolist())
        kinds = [
            [name for label, name in enumerate(names) if (label in tested) == kind] for kind in (True, False)
        ]
        note = f"Tested on {len(tested)} of its {len(names)} classes: {some_of(kinds[0], 30)}."
        return [note + f" There were no test images of {some_of(kinds[1], 30)}." * bool(kinds[1])]

    @property
    def scope(self) -> str:
        tested, known = set(self.stream.test.labels.tolist()), self.setup.new_classes.start
        if min(tested) >= known:
            return "new classes only"
        marks = (
            [f"{len(tested)} of {self.class_count} classes only"] if len(tested) < self.class_count else []
        )
        if not self.learnt_before.is_complete:
            marks.append("may have trained on its test images")
        return "; ".join(marks)

    @property
    def learnt_before(self) -> LearntImages:
        return self.setup.model.learnt

    @property
    def request(self) -> dict[str, str]:
        return self.setup.given

    def take_over(self, state: MethodState, device: torch.device) -> None:
        state.restore(self.setup.model.state, device)


def continued_setup(request: RunRequest) -> tuple[LoadedMethod, ContinuedSetup]:
    raise_together(_option_problems(request))
    model = SavedModel.read(request.continue_from or "").with_memory()
    card, data = model.card, Path(request.data or "").expanduser().absolute()
    method = card.method.load(
        model.folder, next(iter(listed(request.method)), None), trust_code=request.trust_code
    )
    if method.cls.sees != Sees.CURRENT or method.cls.needs & {Need.HISTORY, Need.BUDGET}:
        raise InputError(
            f"{method.name} cannot be continued: it trains on the earlier images too, or to a budget of "
            "pretraining. Train a method that learns task by task, such as slca or ncm."
        )
    own = own_data_benchmark(data, 1)
    changes = {
        "scenario": "continued",
        "class_order": "natural",
        "input": card.pipeline,
        "auto_crop": False,
        "seeds": (card.seed,),
    }
    changes |= {"name": f"{own.name.removesuffix('-cil-1')}-continued", "tried_on": (card.backbone.name,)}
    # The digest tells apart two models of one id, as a GPU may train them.
    parent = f"{card.run}-{file_digest(model.path)[:8]}"
    overrides = {"data": "own", "continues": parent} | ({"limit": request.limit} if request.limit else {})
    setup = ContinuedSetup(
        own.model_copy(update=changes),
        overrides,
        card.backbone.name,
        card.backbone,
        request.limit,
        model=model,
        given={"continue_from": str(request.continue_from), "data": str(request.data)},
    )
    setup.located_backbone = model.backbone
    setup.located_data = replace(own_dataset(data, card.classes), known_whites=card.whites)
    if setup.revisited and not method.cls.merges_classes:
        raise InputError(
            f"The model already knows {some_of(setup.revisited)}, and {method.name} cannot add images to a "
            "known class: it has no way to merge them with what it has learnt (`merges_classes`). Take those "
            "classes out of the training images, or train with a method that can, such as slca or ncm."
        )
    return method, setup


def _option_problems(request: RunRequest) -> Problems:
    problems = Problems()
    if request.data is None:
        problems.append("--continue-from needs --data: a folder with one sub-folder for each class to learn.")
    if len(listed(request.method)) > 1:
        problems.append("--continue-from takes the method from the model. Leave --method out.")
    for name in _DECIDED_BY_THE_MODEL:
        if getattr(request, name):
            option = "--" + name.replace("_", "-").replace("overrides", "override")
            problems.append(
                f"--continue-from learns --data as one task, as the model was set up. Drop {option}."
            )
    return problems


def require_fitting(spec: ContinuedSpec) -> None:
    """The model must come back whole, and the settings must not ask for other modules than it has."""
    model, cls = spec.setup.model, spec.method.cls
    try:
        model.rebuilt(cls)
    except StateError as error:
        raise InputError(f"The model in {model.folder} cannot be continued. {error}") from None
    if changed := spec.changed_settings:
        before, after = (
            {
                key: getattr(value, "shape", None)
                for key, value in model.untrained(cls, config).state_dict().items()
            }
            for config in (model.config(cls), spec.config)
        )
        if before != after:
            raise InputError(f"A trained model cannot change its shape, as --set {', '.join(changed)} would.")
