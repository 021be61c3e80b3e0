"""Settings that several methods share."""

from typing import Literal, Self

from clbench import Schedule, Task, Training, from_recipe


class QuarterCosineAdam(Training):
    """CODA-Prompt's optimiser and schedule, which InfLoRA's authors took over."""

    optimizer: Literal["sgd", "adam", "adamw"] = "adam"
    weight_decay: float = 0.0
    schedule: Schedule = "quarter-cosine"
    fresh_norm: bool = False


class LaterDecay(Training):
    later_weight_decay: float | None = from_recipe(None, ge=0)
    """Takes the place of `weight_decay` after the first task."""

    def for_task(self, task: Task) -> Self:
        if task.index == 0 or self.later_weight_decay is None:
            return self
        return self.model_copy(update={"weight_decay": self.later_weight_decay})
