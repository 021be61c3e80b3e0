"""The slow learner of Zhang et al. (2023): the backbone learns far more slowly than the head."""

from typing import Any, ClassVar

from torch import Tensor

from clbench import Batch, Method, Recipe, Settings, Task, fit
from clbench.methods.losses import task_cross_entropy


class SlowLearner(Method):
    """Also the base of most other methods, which replace `loss` or add to `learn`."""

    data_parallel = merges_classes = True
    Config: ClassVar[type[Settings]] = Recipe

    def learn(self, task: Task) -> None:
        self.head.grow(len(task.classes), train_old=bool(task.revisited))
        fit(task, self.loss, self.parameter_groups())

    def loss(self, batch: Batch) -> Tensor:
        return task_cross_entropy(self(batch.images), batch)

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [
            {"params": self.backbone.parameters(), "lr": self.config.backbone_lr},
            {"params": self.head.parameters(), "lr": self.config.head_lr},
        ]
