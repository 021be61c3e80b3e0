"""Learning without forgetting (Li and Hoiem, 2016)."""

from copy import deepcopy
from functools import partial

import torch
from torch import Tensor

from clbench import Batch, Method, Recipe, Task, fit, from_recipe
from clbench.methods.losses import distillation, task_cross_entropy
from clbench.methods.slow_learner import SlowLearner


class LwF(SlowLearner):
    data_parallel = merges_classes = True

    class Config(Recipe):
        distill_weight: float = from_recipe(1.0, ge=0)
        temperature: float = from_recipe(2.0, gt=0)

    def learn(self, task: Task) -> None:
        # The teacher is the model as the last task left it, so it adds nothing to the carried state.
        loss = partial(self.distilled_loss, deepcopy(self).eval()) if task.index else self.loss
        self.head.grow(len(task.classes), train_old=bool(task.revisited))
        fit(task, loss, self.parameter_groups())

    def distilled_loss(self, teacher: Method, batch: Batch) -> Tensor:
        logits = self(batch.images)
        with torch.no_grad():
            targets = teacher(batch.images)
        kept = distillation(logits, targets, self.config.temperature)
        return task_cross_entropy(logits, batch) + self.config.distill_weight * kept
