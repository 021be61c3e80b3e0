"""Linear evaluation (Galashov et al., 2023): a frozen backbone, and a head trained on its cached features."""

from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clbench import FeatureBatch, RateSweep, Settings, Task, Training, fit, from_recipe
from clbench.methods.losses import without_absent_classes


class LinearRecipe(Training):
    lr: float = from_recipe(0.01, gt=0)
    views: int = from_recipe(8, ge=0)
    """Cached random crops of each image. 0 stands for the centre crop."""
    logits: Literal["task", "seen"] = from_recipe("task")
    """What cross-entropy covers. With `seen`, the rows of earlier classes train too."""
    fresh_norm: bool = False

    @property
    def trains_earlier_logits(self) -> bool:
        return self.logits == "seen"

    @property
    def cached_views(self) -> int:
        return max(1, self.views)


class Linear(RateSweep):
    Config: ClassVar[type[Settings]] = LinearRecipe
    merges_classes = True

    def learn(self, task: Task) -> None:
        self.grow(task)
        fit(task.embedded(self.config.views), self.loss, self.parameter_groups())

    def grow(self, task: Task) -> None:
        """The problem is convex, so zero is as good a start as any, and the same for every rate."""
        for head in self.heads:
            head.grow(len(task.classes), train_old=self.config.trains_earlier_logits or bool(task.revisited))
            nn.init.zeros_(head.weight[len(head.weight) - len(task.classes) :])

    def loss(self, batch: FeatureBatch) -> Tensor:
        within_task = self.config.logits == "task"
        first = batch.classes.start if within_task and not batch.revisited else 0
        of_heads = self.logits_of_heads(batch.features, first)
        if within_task and batch.revisited:
            of_heads = [without_absent_classes(logits, batch) for logits in of_heads]
        return torch.stack([F.cross_entropy(logits, batch.labels - first) for logits in of_heads]).sum()
