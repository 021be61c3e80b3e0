"""Low-rank updates of a ViT's attention (Hu et al., 2022)."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clbench import Backbone, Batch, InputError, Task
from clbench.methods.adapters import require_standard_blocks


class LoRA(nn.Module):
    """The update `scale` * `up` @ `down` of a layer's `outputs`. `up` starts at zero."""

    def __init__(self, down: Tensor, outputs: range, scale: float | nn.Parameter) -> None:
        super().__init__()
        self.down = nn.Parameter(down.contiguous())
        self.up = nn.Parameter(down.new_zeros(len(outputs), len(down)))
        self.first_output, self.scale = outputs.start, scale


class WithLoRA(nn.Module):
    """A linear layer plus any number of updates."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear = linear
        self.updates: Any = nn.ModuleList()

    def add(self, down: Tensor | int, part: str = "qkv", scale: float | nn.Parameter = 1.0) -> LoRA:
        """`down` is a rank x inputs matrix, or a rank for a random one. `part` is q, k, v, qk, kv or qkv."""
        if isinstance(down, int):
            down = nn.Linear(self.linear.in_features, down, bias=False).weight.detach()
        if not part or part not in "qkv":
            raise InputError(f"A LoRA covers q, k, v, qk, kv or qkv, not {part!r}. Add one for each part.")
        third, first = self.linear.out_features // 3, "qkv".index(part)
        outputs = range(first * third, (first + len(part)) * third)
        self.updates.append(LoRA(down.to(self.linear.weight, copy=True), outputs, scale))
        return self.updates[-1]

    def forward(self, tokens: Tensor) -> Tensor:
        if not self.updates:
            return self.linear(tokens)
        # Apart from the weight, in which half precision would round a small update away.
        down, up = self._factors()
        return self.linear(tokens) + F.linear(F.linear(tokens, down), up)

    @torch.no_grad()
    def merge(self) -> None:
        """Fold the updates into the weight, where they cost nothing."""
        if not self.updates:
            return
        down, up = self._factors()
        self.linear.weight += up @ down
        self.updates = nn.ModuleList()

    def _factors(self) -> tuple[Tensor, Tensor]:
        """All updates as one, so that their number adds no products."""
        rows = self.linear.out_features
        ups = [
            F.pad(each.scale * each.up, (0, 0, each.first_output, rows - each.first_output - len(each.up)))
            for each in self.updates
        ]
        return torch.cat([each.down for each in self.updates]), torch.cat(ups, dim=1)


def lora_layers(backbone: Backbone) -> list[WithLoRA]:
    """The query, key and value projection of each block. The first call, in __init__, wraps them."""
    require_standard_blocks(backbone)
    net: Any = backbone.net
    for block in net.blocks:
        if not isinstance(block.attn.qkv, WithLoRA):
            block.attn.qkv = WithLoRA(block.attn.qkv)
    return [block.attn.qkv for block in net.blocks]


def second_moments(backbone: Backbone, task: Task) -> Sequence[Tensor]:
    """For each of `lora_layers`, the mean of x x' over the tokens of the task's augmented images.

    They are in float64, and so on the CPU.
    """

    layers = lora_layers(backbone)

    @torch.no_grad()
    def of_batch(batch: Batch) -> Tensor:
        inputs: list[Tensor] = []
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, given: inputs.append(given[0])))
            backbone(batch.images)
        rows = (tokens.flatten(0, 1).float() for tokens in inputs)
        return torch.stack([each.T @ each for each in rows]) / inputs[0].shape[1]

    return (task.sum(of_batch, augmented=True, float32=False).cpu().double() / len(task)).unbind()


def leading_directions(symmetric: Tensor, count: int) -> Tensor:
    """The eigenvectors of the largest eigenvalues, as rows, the largest first."""
    return torch.linalg.eigh(symmetric).eigenvectors.flip(1).T[:count]
