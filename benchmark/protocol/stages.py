"""What a continual-pretraining benchmark adds: budgets, a recipe for each objective, and probes."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from clbench.protocol.settings import MAX_SEEDS, Seed, Settings, as_plain, validated

PROBE_PREFIX = "probe."


class Probing(Settings):
    method: str = "finetune"
    seeds: tuple[Seed, ...] | None = Field(default=None, min_length=1, max_length=MAX_SEEDS)
    epochs: PositiveInt | None = None
    """Of the probe and of its scratch reference. None, here and for `seeds`, keeps each probe's own."""


class Stages(Settings):
    budgets: tuple[Annotated[int, Field(ge=2)], ...] = Field(min_length=1)
    """The images that a strategy may train on. Each is a run with a full schedule of its own."""
    stage_a_method: str = "a-only"
    stage_a_epochs: PositiveInt | None = None
    """None stands for the `epochs` of the objective's recipe."""
    probes: tuple[str, ...] = ()
    probe: Probing = Probing()
    objective_recipes: dict[str, dict[str, Any]] = Field(default_factory=dict)

    def protocol(self) -> dict[str, Any]:
        """What `--override` can change."""
        fixed = ("stage_a_method", "objective_recipes")
        return {key: value for key, value in as_plain(self).items() if not key.startswith(fixed)}

    def overridden(self, overrides: Mapping[str, Any]) -> "Stages":
        fixed = {"stage_a_method": self.stage_a_method, "objective_recipes": self.objective_recipes}
        return validated(Stages, fixed | self.protocol() | dict(overrides), "override")
