"""The runs of continual pretraining: stage A, the strategies that follow it, and the probes of each."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from clbench.protocol.access import Sees
from clbench.protocol.registry import find_benchmark
from clbench.results.schema import RunIdentity, Stage
from clbench.runner.parents import BACKBONE_FILE, PROBES_FOLDER, STATE_FILE
from clbench.runner.pretraining_setup import PretrainingSetup
from clbench.runner.spec import RunSpec

_DATA: dict[str, Literal["A", "B"]] = {Sees.PREVIOUS_STAGE: "A", Sees.CURRENT: "B"}


@dataclass(frozen=True, eq=False)
class StageSpec(RunSpec):
    setup: PretrainingSetup
    given_budget: int | None = None
    """None makes this stage A, whose length is in epochs."""

    @property
    def is_stage_a(self) -> bool:
        return self.given_budget is None

    @property
    def name(self) -> str:
        if self.is_stage_a:
            return "stage A"
        number = len(self.setup.benchmark.sequence)
        return f"{self.method.name} for {self.given_budget:,} images" + f" in stage {number}" * bool(number)

    @property
    def epochs_of_a(self) -> int:
        return self.setup.stages.stage_a_epochs or self.configuration.plain()["epochs"]

    @cached_property
    def budget(self) -> int:
        return self.given_budget or self.epochs_of_a * len(self.stream.training_images(range(1))[0])

    @property
    def overrides(self) -> dict[str, Any]:
        """Only what this run depends on, so that a run from random weights serves beside any stage A."""
        setup, found = self.setup, dict(self.setup.overrides)
        if self.given_budget is not None and self.given_budget not in setup.own_stages.budgets:
            found["budgets"] = [self.given_budget]
        if self.inherits and setup.stage_a_name:
            found["stage_a"] = setup.supplied_stage_a.name if setup.supplied_stage_a else setup.stage_a_name
        elif (
            self.inherits or self.is_stage_a
        ) and setup.stages.stage_a_epochs != setup.own_stages.stage_a_epochs:
            found["stage_a_epochs"] = setup.stages.stage_a_epochs
        return found

    @property
    def hands_on(self) -> list[str]:
        """The last stage of a sequence keeps its state too, so that a further one can be added."""
        is_continued = self.is_stage_a or (self.inherits and bool(self.setup.benchmark.sequence))
        return [BACKBONE_FILE, STATE_FILE] if is_continued else [BACKBONE_FILE]

    @property
    def probe_groups(self) -> dict[str, str]:
        return {probe.name: probe.group for probe in map(find_benchmark, self.setup.own_stages.probes)}

    def _identify(self) -> RunIdentity:
        identity, parent = super()._identify(), self.parent.id if self.parent else None
        data: Literal["A", "B", "A+B"] = _DATA.get(identity.sees) or "A+B"
        stage = Stage(is_stage_a=self.is_stage_a, budget=self.budget, data=data, stage_a=parent)
        config = {key: value for key, value in identity.config.items() if key != "epochs"}
        names = [listed.name for listed in self.setup.benchmark.sequence]
        return identity.model_copy(update={"stage": stage, "config": config, "stage_names": names})


@dataclass(frozen=True, eq=False, kw_only=True)
class ProbeSpec(RunSpec):
    """It takes only its parent's backbone, lies within its folder, and goes when that is trained again."""

    parent: RunSpec

    @property
    def name(self) -> str:
        return f"{self.method.name} after {self.parent.name} of seed {self.parent.seed}"

    @property
    def home(self) -> Path:
        return self.parent.folder / PROBES_FOLDER

    def _identify(self) -> RunIdentity:
        identity = super()._identify()
        fingerprints = identity.fingerprints.model_copy(update={"weights": self.parent.id})
        changes = {
            "probe_of": self.parent.id,
            "backbone": identity.architecture,
            "fingerprints": fingerprints,
        }
        return identity.model_copy(update=changes)
