"""Classifiers besides `clbench.LinearHead`."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clbench import LinearHead, Task


def cosines(features: Tensor, rows: Tensor) -> Tensor:
    return F.normalize(features, dim=1) @ F.normalize(rows, dim=1).T


class CosineHead(nn.Module):
    """The cosine to a weight for each class, times `scale`. Without one, the scale trains from 1."""

    def __init__(self, features: int, scale: float | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(0, features))
        self.scale = nn.Parameter(torch.ones(1)) if scale is None else scale

    def grow(self, classes: int) -> None:
        bound = self.weight.shape[1] ** -0.5
        rows = torch.empty(classes, self.weight.shape[1]).uniform_(-bound, bound)
        self.weight = nn.Parameter(torch.cat([self.weight.detach(), rows.to(self.weight)]))

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * cosines(features, self.weight)


class FutureClasses(LinearHead):
    """Rows for the classes that have not arrived. With a method's own head, they cover the whole stream."""

    def hand_over(self, head: LinearHead, task: Task) -> None:
        """Instead of `head.grow`: the task's rows move there, as trained so far."""
        new = len(task.classes)
        self.grow(max(0, task.class_count - task.classes.start - len(self.bias)), train_old=True)
        weight, bias = self.as_linear()
        joined = (
            torch.cat([old, rows[:new]]) for old, rows in zip(head.as_linear(), (weight, bias), strict=True)
        )
        head.assign(next(joined), next(joined), [*head.task_sizes, new] if new else head.task_sizes)
        self.assign(weight[new:], bias[new:], [])
