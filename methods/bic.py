"""Bias correction (Wu et al., 2019)."""

from copy import deepcopy
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from clbench import Batch, Method, Task, fit, from_recipe
from clbench.methods.losses import distillation
from clbench.methods.rehearsal import Rehearsal, RehearsalRecipe, rank_in_class, rebalance

# Keeps the correction finite when the few held-out images are separable.
CORRECTION_RIDGE = 1e-3


class BiC(Rehearsal):
    data_parallel = True

    class Config(RehearsalRecipe):
        temperature: float = from_recipe(2.0, gt=0)
        held_out: float = from_recipe(0.1, gt=0, lt=1)
        """The share of an old class's exemplars that fits the correction; new classes give as many."""

    def learn(self, task: Task) -> None:
        loss = partial(self.distilled_loss, deepcopy(self).eval()) if task.index else self.loss
        self.head.grow(len(task.classes), train_old=True)
        both = task.with_memory(self.memory)
        held_out = self.hold_out(both)
        fit(both.select(~held_out), loss, self.parameter_groups())
        if held_out.any():
            self.correct_bias(both.select(held_out))
        rebalance(self.memory, task)

    def loss(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self(batch.images), batch.labels)

    def distilled_loss(self, teacher: Method, batch: Batch) -> Tensor:
        logits = self(batch.images)
        with torch.no_grad():
            targets = teacher(batch.images)
        old_share = batch.classes.start / batch.classes.stop
        kept = distillation(logits, targets, self.config.temperature)
        return (1 - old_share) * F.cross_entropy(logits, batch.labels) + old_share * kept

    def hold_out(self, both: Task) -> Tensor:
        """As many images of every class: at least one, but never a new class's last."""
        labels, old_classes = both.labels, both.classes.start
        mask = torch.zeros(len(both), dtype=torch.bool)
        if len(self.memory):
            count = max(1, round(self.config.held_out * len(self.memory) / old_classes))
            spare = labels.bincount()[labels] - (labels >= old_classes).long()
            shuffled = torch.randperm(len(both), generator=both.generator("held out"))
            mask[shuffled] = rank_in_class(labels[shuffled]) < spare[shuffled].clamp(max=count)
        return mask

    def correct_bias(self, held_out: Task) -> None:
        """Fit z -> a z + b for the new classes, and fold it into their rows of the head."""
        logits, labels = held_out.map(lambda batch: self(batch.images)).cpu(), held_out.labels
        new = held_out.classes.start
        if not (labels >= new).any():
            return
        change = torch.zeros(2, requires_grad=True)
        optimizer = torch.optim.LBFGS([change], max_iter=100, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            optimizer.zero_grad()
            corrected = torch.cat([logits[:, :new], (1 + change[0]) * logits[:, new:] + change[1]], dim=1)
            value = F.cross_entropy(corrected, labels) + CORRECTION_RIDGE * change.square().sum()
            value.backward()
            return value.detach()

        optimizer.step(objective)
        stretch, shift = change.tolist()
        with torch.no_grad():
            self.head.weight[new:] *= 1 + stretch
            self.head.bias[new:] = (1 + stretch) * self.head.bias[new:] + shift
