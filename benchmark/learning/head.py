"""The default classifier."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class LinearHead(nn.Module):
    """Features to the logits of the seen classes, in order of arrival. It grows with each task.

    Rows that no longer train are buffers, so that neither weight decay nor momentum can move them.
    """

    frozen_weight: Tensor
    frozen_bias: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("frozen_weight", torch.empty(0, features))
        self.register_buffer("frozen_bias", torch.empty(0))
        self.weight = nn.Parameter(torch.empty(0, features))
        self.bias = nn.Parameter(torch.empty(0))
        self.task_sizes: list[int] = []

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, *self.as_linear())

    def as_linear(self) -> tuple[Tensor, Tensor]:
        """The weight and bias of all seen classes."""
        return torch.cat([self.frozen_weight, self.weight]), torch.cat([self.frozen_bias, self.bias])

    @torch.no_grad()
    def grow(self, classes: int, *, train_old: bool = False) -> None:
        """Add rows for a task's classes. Earlier rows are frozen unless `train_old`."""
        new_weight = nn.init.trunc_normal_(torch.empty(classes, self.weight.shape[1]), std=0.02)
        weight = torch.cat([self.frozen_weight, self.weight, new_weight.to(self.weight)])
        bias = torch.cat([self.frozen_bias, self.bias, self.bias.new_zeros(classes)])
        sizes = [*self.task_sizes, classes] if classes else self.task_sizes
        self.assign(weight, bias, sizes, frozen=0 if train_old else len(bias) - classes)

    def assign(self, weight: Tensor, bias: Tensor, task_sizes: Sequence[int], *, frozen: int = 0) -> None:
        """Become a copy of these rows, of which the first `frozen` do not train."""
        self.frozen_weight, self.frozen_bias = (
            weight[:frozen].detach().clone(),
            bias[:frozen].detach().clone(),
        )
        self.weight = nn.Parameter(weight[frozen:].detach().clone())
        self.bias = nn.Parameter(bias[frozen:].detach().clone())
        self.task_sizes = list(task_sizes)

    def get_extra_state(self) -> list[int]:
        return list(self.task_sizes)

    def set_extra_state(self, state: list[int]) -> None:
        self.task_sizes = list(state)
