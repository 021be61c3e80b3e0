"""A continual-pretraining benchmark as the user asked for it, with its probes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from clbench.data.dataset import SplitName
from clbench.data.images import ImageSet
from clbench.data.joined import JoinedDataset
from clbench.errors import InputError
from clbench.plugins.loader import LoadedMethod
from clbench.protocol.configuration import Configuration, differences
from clbench.protocol.settings import flatten, resolve
from clbench.protocol.stages import Stages
from clbench.runner.image_checks import warn_of_contents
from clbench.runner.parents import SuppliedParent
from clbench.runner.setup import Setup

DEFAULT_OBJECTIVE = "supervised"


@dataclass(eq=False, kw_only=True)
class PretrainingSetup(Setup):
    stages: Stages
    """After `--override`. Only a change to the training itself is among `overrides`, so that other budgets
    or probes reuse all that is trained."""
    stage_a_name: str | None = None
    supplied_stage_a: SuppliedParent | None = field(default=None, repr=False)
    is_last: bool = True

    @property
    def own_stages(self) -> Stages:
        assert self.benchmark.stages is not None
        return self.benchmark.stages

    def _warn_of_own_images(self, loaded: Mapping[SplitName, ImageSet]) -> None:
        super()._warn_of_own_images(loaded)
        for part in self.dataset.parts if isinstance(self.dataset, JoinedDataset) and self.is_last else ():
            if part.dataset.is_own:
                warn_of_contents(
                    part.dataset, {each: part.dataset.load(each, self.stored_side) for each in loaded}
                )

    @cached_property
    def by_stage(self) -> list["PretrainingSetup"]:
        """One for each stage after the first. The last is this one."""
        data, earlier = self.located_data, []
        for number in range(2, len(self.benchmark.sequence)):
            so_far = JoinedDataset.of(data.parts[:number]) if isinstance(data, JoinedDataset) else None
            benchmark = self.benchmark.up_to_stage(number)
            earlier.append(
                replace(self, benchmark=benchmark, located_data=so_far, is_last=False, _streams={})
            )
        return [*earlier, self]

    def configure(self, method: LoadedMethod, settings: Mapping[str, Any]) -> Configuration:
        if "epochs" in settings:
            raise InputError(
                "A budget of images, not `epochs`, sets the length of pretraining. Use --override "
                "budgets=N,M, or --override stage_a_epochs=N, or --override probe.epochs=N."
            )
        return super().configure(method, settings)

    def _recipe(self, method: LoadedMethod, settings: Mapping[str, Any]) -> dict[str, Any]:
        """A sum of objectives takes the recipe of its last term."""
        shared = self.benchmark.recipe_for(method.base_name, self.architecture, "random")
        objective = getattr(resolve(method.cls.Config, shared, settings), "objective", DEFAULT_OBJECTIVE)
        own = self.benchmark.own_recipe(method.base_name, self.architecture, "random")
        return (
            shared | flatten(self.stages.objective_recipes.get(objective.split("+")[-1], {})) | flatten(own)
        )

    def changed_settings(self, method: LoadedMethod, chosen: Configuration) -> dict[str, Any]:
        """Against the defaults of its own objective."""
        objective = {key: value for key, value in chosen.plain().items() if key == "objective"}
        return differences(chosen, lambda: self.configure(method, objective))


@dataclass(eq=False)
class ProbeSetup(Setup):
    """A probe of the backbones that pretraining makes. Its own backbone gives only the architecture."""

    @property
    def pretraining(self) -> str:
        return "unknown"
