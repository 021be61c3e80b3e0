"""Elastic weight consolidation (Kirkpatrick et al., 2017), in its online form with one Fisher."""

from functools import partial

import torch
from torch import Tensor

from clbench import Backbone, Batch, Recipe, Task, fit, from_recipe
from clbench.methods.slow_learner import SlowLearner


class EWC(SlowLearner):
    data_parallel = merges_classes = True

    class Config(Recipe):
        strength: float = from_recipe(10.0, ge=0)
        fisher_decay: float = from_recipe(1.0, ge=0, le=1)
        fisher_images: int = from_recipe(1000, ge=1)
        """At most this many images of each task estimate its Fisher."""

    fisher: Tensor
    """The diagonal, over the backbone only: earlier heads are frozen anyway."""

    def __init__(self, backbone: Backbone, config: Config) -> None:
        super().__init__(backbone, config)
        self.register_buffer("fisher", torch.zeros(sum(p.numel() for p in backbone.parameters())))

    def learn(self, task: Task) -> None:
        anchors = [parameter.detach().clone() for parameter in self.backbone.parameters()]
        self.head.grow(len(task.classes), train_old=bool(task.revisited))
        fit(task, partial(self.anchored_loss, anchors) if task.index else self.loss, self.parameter_groups())
        self.fisher = self.config.fisher_decay * self.fisher + self.empirical_fisher(task)

    def anchored_loss(self, anchors: list[Tensor], batch: Batch) -> Tensor:
        return self.loss(batch) + self.config.strength / 2 * self.penalty(anchors)

    def penalty(self, anchors: list[Tensor]) -> Tensor:
        weights = self.fisher.split([anchor.numel() for anchor in anchors])
        moves = [
            (now - then).flatten() for now, then in zip(self.backbone.parameters(), anchors, strict=True)
        ]
        return torch.stack(
            [(weight * move.square()).sum() for weight, move in zip(weights, moves, strict=True)]
        ).sum()

    def empirical_fisher(self, task: Task) -> Tensor:
        def squared_gradient(image: Batch) -> Tensor:
            parts = torch.autograd.grad(
                self.loss(image), list(self.backbone.parameters()), materialize_grads=True
            )
            return torch.cat([part.flatten() for part in parts]).square_()

        sample = task.select(
            torch.randperm(len(task), generator=task.generator("fisher"))[: self.config.fisher_images]
        )
        # One image at a time: the square of a batch's mean gradient is not a Fisher.
        return sample.sum(squared_gradient, batch_size=1) / len(sample)
