"""One run, addressed by its content."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch

from clbench.backbones.model import Backbone
from clbench.errors import InputError
from clbench.files import fingerprint
from clbench.learning.method_state import MethodState
from clbench.models.learnt_images import LearntImages
from clbench.plugins.inputs import changed, read_inputs
from clbench.plugins.loader import LoadedMethod
from clbench.protocol.access import Sees, StartsFrom
from clbench.protocol.configuration import Configuration
from clbench.protocol.hashing import hashed_fields, unhashed_settings
from clbench.protocol.scenarios.base import TaskSpec
from clbench.protocol.settings import Settings
from clbench.protocol.splits import Split
from clbench.protocol.stream import Stream
from clbench.results import identity as ids
from clbench.results.metrics import count_per_task
from clbench.results.migrations import as_begun, stored_id
from clbench.results.ranking import describe_settings
from clbench.results.schema import Fingerprints, Result, RunIdentity
from clbench.results.status import RunStatus
from clbench.results.store import (
    CHECKPOINTS_FOLDER,
    MODEL_FILE,
    PREDICTIONS_FILE,
    RESULT_FILE,
    NewerFormatError,
    is_whole,
    read_sound_result,
)
from clbench.runner.parents import SuppliedParent, trained_backbone
from clbench.runner.setup import Setup

REFERENCES_FOLDER = "references"

RunState = Literal["done", "to run", "to resume", "to retry"]


@dataclass(frozen=True, eq=False)
class RunSpec:
    setup: Setup
    method: LoadedMethod
    configuration: Configuration
    seed: int
    out: Path
    parent: "RunSpec | SuppliedParent | None" = None
    """The run whose backbone this one starts from."""

    @property
    def config(self) -> Settings:
        return self.configuration.config

    @property
    def requires(self) -> "RunSpec | None":
        """The run that must be finished first."""
        return self.parent if isinstance(self.parent, RunSpec) else None

    @property
    def inherits(self) -> bool:
        """Whether it also takes over the rest of its parent's state."""
        return self.method.cls.starts_from == StartsFrom.PARENT

    @property
    def hands_on(self) -> list[str]:
        """The files that it keeps, so that it can be a parent."""
        return []

    @property
    def budget(self) -> int | None:
        return None

    @property
    def probe_groups(self) -> dict[str, str]:
        return {}

    @property
    def overrides(self) -> dict[str, Any]:
        return self.setup.overrides

    @property
    def changed_settings(self) -> dict[str, Any]:
        return self.setup.changed_settings(self.method, self.configuration)

    @property
    def earlier_tasks(self) -> int:
        """Those that the method has learnt before this run."""
        return 0

    @property
    def class_count(self) -> int:
        return self.setup.scenario.class_count(self._whole_split)

    @property
    def task_count(self) -> int:
        tasks = self.setup.scenario.tasks(self._whole_split, self.method.cls.sees, None)
        return self.earlier_tasks + len(tasks)

    @property
    def _whole_split(self) -> Split:
        """A search that ends after its first tasks still tells a method of all."""
        return self.setup.benchmark.split(len(self.setup.dataset.label_names), self.seed)

    @property
    def classes_per_task(self) -> tuple[int, ...]:
        """Known without reading an image."""
        return self._whole_split.task_sizes[: self.setup.first_tasks]

    @property
    def reloads_weights(self) -> bool:
        """Whether the backbone that a resumed run builds is worth leaving out of checkpoints."""
        return self.pretrained

    @property
    def class_names(self) -> list[str]:
        """Of the classes that it ends with, in the order of their logits."""
        labels = self.stream.split.official(range(self.tasks[-1].classes.stop))
        return self.setup.dataset.classes_of(labels)

    @property
    def saves_model(self) -> bool:
        return self.method.name in self.setup.models_to_save

    @property
    def notes(self) -> list[str]:
        return []

    @property
    def scope(self) -> str:
        return ""

    @property
    def learnt_before(self) -> LearntImages:
        return LearntImages()

    @property
    def request(self) -> dict[str, str]:
        return self.setup.given | ({"method": self.method.given} if self.method.given else {})

    def take_over(self, state: MethodState, device: torch.device) -> None:
        """Bring a newly built method to where this run starts."""

    def build_backbone(self, *, rehearsal: bool = False) -> Backbone:
        """A rehearsal comes before any run has run, so it does without the weights that one would make."""
        source, size, parent = self.setup.backbone, self.setup.pipeline.size, self.parent
        if isinstance(parent, SuppliedParent) and parent.backbone:
            return parent.backbone.build(size, pretrained=True)
        if parent and not (rehearsal and self.requires) and parent.folder:
            return trained_backbone(source, parent.folder, size)
        return source.build(size, pretrained=self.pretrained)

    @property
    def title(self) -> str:
        return f"{self.name} on {self.setup.benchmark.name}, seed {self.seed}"

    @property
    def pretrained(self) -> bool:
        return self.method.cls.starts_from == StartsFrom.PRETRAINED

    @cached_property
    def is_reference(self) -> bool:
        """Only the benchmark's own method, recipe and seeds can make a denominator."""
        benchmark = self.setup.benchmark
        ours = self.method.built_in and self.method.name == benchmark.reference and not self.pretrained
        return ours and self.seed in benchmark.seeds and not self.changed_settings

    @cached_property
    def stream(self) -> Stream:
        return self.setup.stream(self.seed)

    @cached_property
    def tasks(self) -> list[TaskSpec]:
        return self.stream.tasks(self.method.cls.sees, self.budget)

    @cached_property
    def identity(self) -> RunIdentity:
        """Where the files that its plug-in read have changed since, it is another run."""
        identity, method = self._under_earlier_fingerprints(), self.method
        while not method.built_in and (
            changes := changed(read_inputs(self._folder_of(identity)), method.root, method.inputs)
        ):
            variant = fingerprint([identity.variant, changes])[:16]
            identity = identity.model_copy(update={"variant": variant, "id_format": 2})
        return identity

    def _under_earlier_fingerprints(self) -> RunIdentity:
        """A plug-in keeps the fingerprint of the first release in a folder where it ran under that."""
        identity, text = self._identify(), self.method.fingerprints.text
        found = self._as_begun(identity)
        if text == self.method.fingerprint or self._folder_of(found).exists():
            return found
        fingerprints = identity.fingerprints.model_copy(update={"method": text})
        older = self._as_begun(identity.model_copy(update={"fingerprints": fingerprints}))
        others = self.out.glob(f"*/*/{folder_name(identity.method)}/*/{RESULT_FILE}")
        ran = self._folder_of(older).exists() or any(text.encode() in path.read_bytes() for path in others)
        return older if ran else found

    def _as_begun(self, identity: RunIdentity) -> RunIdentity:
        return as_begun(identity, self.setup.benchmark, self._folder_of(identity).parent)

    def _identify(self) -> RunIdentity:
        setup, split, scenario = self.setup, self.stream.split, self.setup.scenario
        if self.configuration.sweep:
            setup.require_validation(self.seed)
        return RunIdentity(
            kind=scenario.kind,
            engine_version=ids.ENGINE_VERSION,
            method=self.method.name,
            built_in=self.method.built_in,
            versions=self.method.versions,
            benchmark=setup.benchmark.name,
            benchmark_version=setup.benchmark.version,
            scenario=scenario.name,
            backbone=setup.backbone_info.name if self.pretrained else f"{setup.architecture}.random",
            architecture=setup.architecture,
            seed=self.seed,
            custom=bool(self.overrides),
            overrides=self.overrides,
            evaluated_on=setup.evaluated_on,
            is_reference=self.is_reference,
            reference_version=setup.benchmark.scratch_version if self.is_reference else 1,
            sees=self.method.cls.sees,
            starts_from=self.method.cls.starts_from,
            trains_backbone=self.method.cls.trains_backbone,
            config=self.configuration.plain(),
            unhashed=unhashed_settings(self.config),
            execution=setup.execution.recorded(),
            input=hashed_fields(setup.framed_pipeline, "protocol"),
            protocol=setup.benchmark.further_protocol(),
            class_order=list(split.class_order),
            fixed_order=scenario.by_domain or setup.benchmark.class_order != "seeded",
            task_sizes=list(split.task_sizes),
            test_counts=count_per_task(self.stream.test_tasks, len(split.tasks)),
            fingerprints=Fingerprints(
                benchmark=setup.benchmark.fingerprint,
                data=setup.data_fingerprint,
                weights=setup.backbone.fingerprint if self.pretrained else "random",
                method=self.method.fingerprint,
            ),
        )

    @cached_property
    def id(self) -> str:
        return stored_id(self.identity)

    @cached_property
    def shared_training(self) -> Path | None:
        """Where a reference keeps its network. It sees all classes at once, so every split can score it."""
        identity = self.identity
        if not (self.is_reference and identity.sees == Sees.ALL and identity.kind == "incremental"):
            return None
        return self.out / REFERENCES_FOLDER / ids.training_key(identity, self.stream.train.fingerprint)

    @property
    def home(self) -> Path:
        return self.out

    @cached_property
    def folder(self) -> Path:
        return self._folder_of(self.identity)

    def _folder_of(self, run: RunIdentity) -> Path:
        names = map(folder_name, (run.benchmark, run.backbone, run.method))
        return self.home.joinpath(*names, f"seed{run.seed}-{stored_id(run)}")

    @property
    def name(self) -> str:
        return self.method.name

    @property
    def status(self) -> RunStatus:
        details = describe_settings(self.changed_settings | self.identity.execution | self.overrides)
        return RunStatus(
            id=self.id,
            benchmark=self.identity.benchmark,
            backbone=self.identity.backbone,
            method=self.name + (f" ({details})" if details else ""),
            seed=self.seed,
            folder=self.folder.relative_to(self.out).as_posix(),
        )

    @property
    def checkpoint_folder(self) -> Path:
        return self.folder / CHECKPOINTS_FOLDER

    def finished(self) -> Result | None:
        """As `completed`, but a run is also repeated for a wanted model, or for renamed classes."""
        result = self.completed()
        lacks_model = (
            self.saves_model and self.setup.requires_models and not is_whole(self.folder / MODEL_FILE)
        )
        names = self.setup.dataset.label_names
        renamed = result and self.setup.dataset.is_own and result.class_names not in ([], names)
        return None if lacks_model or renamed else result

    def completed(self) -> Result | None:
        """The complete result on disk, if there is one. A damaged one is simply run again."""
        result, outputs = self._stored(), [self.folder / name for name in (PREDICTIONS_FILE, *self.hands_on)]
        return result if result and result.status == "complete" and all(map(is_whole, outputs)) else None

    def failed_since(self, time: str) -> Result | None:
        result = self._stored()
        return (
            result if result and result.status == "failed" and result.environment.finished_at > time else None
        )

    def _stored(self) -> Result | None:
        try:
            result = read_sound_result(self.folder / RESULT_FILE)
        except NewerFormatError:
            raise
        except InputError:
            return None
        return result if result.id == self.id else None

    def state(self) -> RunState:
        if self.finished():
            return "done"
        if (self.folder / RESULT_FILE).exists() and not self.completed():
            return "to retry"
        return "to resume" if self.checkpoint_folder.exists() else "to run"


def folder_name(name: str) -> str:
    return re.sub(r"[^\w.+-]+", "-", name).strip(".")[:100] or "unnamed"
