"""The strategies of continual pretraining (Galashov et al., 2023, section 3).

They train alike. They differ in what they declare, and the harness gives them data and weights to match.
"""

from collections.abc import Callable
from typing import ClassVar

from torch import Tensor

from clbench import Backbone, Batch, Method, Need, Sees, Settings, StartsFrom, Task, fit, from_recipe
from clbench.methods.objectives import Objective, ObjectiveRecipe

REFERENCE_BATCH = 256


class StrategyRecipe(ObjectiveRecipe):
    base_lr: float = from_recipe(0.1, gt=0)
    """The rate for a batch of 256. It grows in proportion to the batch."""


class Strategy(Method):
    data_parallel = True
    Config: ClassVar[type[Settings]] = StrategyRecipe
    needs = frozenset({Need.BUDGET})

    def __init__(self, backbone: Backbone, config: StrategyRecipe) -> None:
        super().__init__(backbone, config)
        self.objective = Objective(backbone, config)

    def learn(self, task: Task) -> None:
        self.train_on(task, self.loss)

    def train_on(self, task: Task, loss: Callable[[Batch], Tensor]) -> None:
        self.head.grow(task.classes.stop - sum(self.head.task_sizes), train_old=True)
        rate = self.config.base_lr * self.config.batch_size / REFERENCE_BATCH
        fit(task, loss, [{"params": self.parameters(), "lr": rate}])

    def loss(self, batch: Batch) -> Tensor:
        return self.objective(self.backbone, self.head, batch)


class Continual(Strategy):
    sees, starts_from = Sees.CURRENT, StartsFrom.PARENT


class WarmStart(Strategy):
    sees, starts_from = Sees.SO_FAR, StartsFrom.PARENT


class Retrain(Strategy):
    sees, starts_from = Sees.SO_FAR, StartsFrom.RANDOM


class AOnly(Strategy):
    sees, starts_from = Sees.PREVIOUS_STAGE, StartsFrom.RANDOM


class BOnly(Strategy):
    sees, starts_from = Sees.CURRENT, StartsFrom.RANDOM
