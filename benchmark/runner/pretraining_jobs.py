"""The runs of continual pretraining: stage A, the strategies that follow it, and the probes of each."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from clbench.backbones.checkpoints import read_checkpoint
from clbench.backbones.model import Backbone
from clbench.backbones.source import Weights
from clbench.errors import InputError
from clbench.results.schema import RunIdentity, Stage
from clbench.runner.pretraining_setup import PretrainingSetup
from clbench.runner.setup import Setup
from clbench.runner.spec import RunSpec

BACKBONE_FILE = "backbone.safetensors"
STATE_FILE = "state.safetensors"
PROBES_FOLDER = "probes"

Data = Literal["A", "B", "A+B"]
_DATA: dict[str, Data] = {"previous": "A", "current": "B", "earlier": "A+B", "all": "A+B"}


@dataclass(frozen=True, eq=False)
class StageSpec(RunSpec):
    setup: PretrainingSetup
    given_budget: int | None = None
    """None makes this stage A, whose length is in epochs."""
    stage_a: "StageSpec | None" = None

    @property
    def is_stage_a(self) -> bool:
        return self.given_budget is None

    @property
    def name(self) -> str:
        return "stage A" if self.is_stage_a else f"{self.method.name} for {self.given_budget:,} images"

    @property
    def data(self) -> Data:
        return _DATA[self.method.cls.sees]

    @property
    def continues(self) -> bool:
        return self.method.cls.starts_from == "previous"

    @property
    def epochs_of_a(self) -> int:
        return self.setup.stages.stage_a_epochs or self.configuration.plain()["epochs"]

    @cached_property
    def budget(self) -> int:
        split = self.stream.split
        if self.given_budget is None:
            return self.epochs_of_a * len(self.stream.train.of_classes(split.official(split.tasks[0])))
        return self.given_budget

    @property
    def requires(self) -> RunSpec | None:
        return self.stage_a

    @property
    def overrides(self) -> dict[str, Any]:
        """Only what this run depends on, so that a run from random weights serves beside any stage A."""
        setup, found = self.setup, dict(self.setup.overrides)
        if self.given_budget is not None and self.given_budget not in setup.own_stages.budgets:
            found["budgets"] = [self.given_budget]
        if self.continues and setup.stage_a_name:
            found["stage_a"] = setup.supplied_stage_a.name if setup.supplied_stage_a else setup.stage_a_name
        elif (
            self.continues or self.is_stage_a
        ) and setup.stages.stage_a_epochs != setup.own_stages.stage_a_epochs:
            found["stage_a_epochs"] = setup.stages.stage_a_epochs
        return found

    @property
    def outputs(self) -> list[Path]:
        return [*super().outputs, self.folder / BACKBONE_FILE, *[self.folder / STATE_FILE] * self.is_stage_a]

    @property
    def previous_folder(self) -> Path | None:
        """The finished run that this one starts from."""
        if self.stage_a:
            return self.stage_a.folder
        return self.setup.supplied_stage_a.folder if self.continues and self.setup.supplied_stage_a else None

    def build_backbone(self, *, rehearsal: bool = False) -> Backbone:
        supplied = self.setup.supplied_stage_a
        if self.continues and supplied and supplied.backbone:
            return supplied.backbone.build(self.setup.pipeline.size, pretrained=True)
        if not (rehearsal and self.stage_a) and self.previous_folder:
            return _trained_backbone(self.setup, self.previous_folder)
        return super().build_backbone()

    def _identify(self) -> RunIdentity:
        identity, supplied = super()._identify(), self.setup.supplied_stage_a
        origin = (
            self.stage_a.id if self.stage_a else supplied.fingerprint if supplied and self.continues else None
        )
        stage = Stage(is_stage_a=self.is_stage_a, budget=self.budget, data=self.data, stage_a=origin)
        config = {key: value for key, value in identity.config.items() if key != "epochs"}
        return identity.model_copy(update={"stage": stage, "config": config})


@dataclass(frozen=True, eq=False, kw_only=True)
class ProbeSpec(RunSpec):
    """It lies within its stage's folder, and goes when that stage is trained again."""

    stage: StageSpec

    @property
    def name(self) -> str:
        return f"{self.method.name} after {self.stage.name} of seed {self.stage.seed}"

    @property
    def requires(self) -> RunSpec:
        return self.stage

    @property
    def home(self) -> Path:
        return self.stage.folder / PROBES_FOLDER

    def build_backbone(self, *, rehearsal: bool = False) -> Backbone:
        return super().build_backbone() if rehearsal else _trained_backbone(self.setup, self.stage.folder)

    def _identify(self) -> RunIdentity:
        identity = super()._identify()
        fingerprints = identity.fingerprints.model_copy(update={"weights": self.stage.id})
        changes = {"probe_of": self.stage.id, "backbone": identity.architecture, "fingerprints": fingerprints}
        return identity.model_copy(update=changes)


def _trained_backbone(setup: Setup, folder: Path) -> Backbone:
    weights = Weights(folder / BACKBONE_FILE, read_checkpoint, setup.backbone.blueprint)
    try:
        return replace(setup.backbone, weights=weights).build(setup.pipeline.size, pretrained=True)
    except InputError as error:
        raise InputError(
            f"{error}\nIf {weights.path} is damaged, delete it: its run is then repeated."
        ) from None
