"""Sequential fine-tuning with one rate for everything: the baseline of Zhang et al. (2023)."""

from typing import Any

from clbench import Training, from_recipe
from clbench.methods.slow_learner import SlowLearner


class Finetune(SlowLearner):
    class Config(Training):
        lr: float = from_recipe(0.005, gt=0)

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": self.parameters(), "lr": self.config.lr}]
