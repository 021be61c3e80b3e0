"""The replay of Galashov et al. (2023): after each step, another on a few images of every earlier task."""

from typing import Literal

from torch import Tensor

from clbench import FeatureBatch, Need, Task, fit, from_recipe
from clbench.methods.linear import Linear, LinearRecipe


class LinearReplay(Linear):
    merges_classes = True
    needs = frozenset({Need.HISTORY})

    class Config(LinearRecipe):
        per_task: int = from_recipe(2, ge=1)
        logits: Literal["seen"] = "seen"

    def learn(self, task: Task) -> None:
        self.grow(task)
        embedded = task.embedded(self.config.views)

        def replay_loss(batch: FeatureBatch) -> Tensor:
            return self.loss(embedded.recall(batch, self.config.per_task))

        fit(embedded, [self.loss, replay_loss] if task.index else self.loss, self.parameter_groups())
