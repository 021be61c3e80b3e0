"""All data at once, from random weights: the denominator of relative scores."""

from torch import Tensor
from torch.nn import functional as F

from clbench import Batch, Method, ScratchRecipe, Sees, StartsFrom, Task, fit


class Scratch(Method):
    data_parallel = True
    Config = ScratchRecipe
    sees = Sees.ALL
    starts_from = StartsFrom.RANDOM

    def learn(self, task: Task) -> None:
        self.head.grow(len(task.classes))
        fit(task, self.loss, [{"params": self.parameters(), "lr": self.config.lr}])

    def loss(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self(batch.images), batch.labels, label_smoothing=self.config.label_smoothing)
