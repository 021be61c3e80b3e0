"""Optimisers and learning-rate schedules, from a recipe."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from clbench.protocol.settings import Training

STEP_FACTOR = 0.1
LARS_TRUST = 1e-3
# CODA-Prompt's schedule. In its authors' code it starts to fall one epoch late, and so it does here.
QUARTER_WAVE = 0.495 * math.pi


class LARS(torch.optim.Optimizer):
    """As BYOL uses it: biases and norms skip decay and scaling, and the rate comes after the momentum.

    timm's differs: it scales only where there is weight decay.
    """

    def __init__(self, groups: Sequence[dict[str, Any]], momentum: float, weight_decay: float) -> None:
        super().__init__(groups, {"momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                update = weight.grad if weight.ndim <= 1 else _trusted(weight, group["weight_decay"])
                if "velocity" not in self.state[weight]:
                    self.state[weight]["velocity"] = torch.zeros_like(weight)
                velocity = self.state[weight]["velocity"].mul_(group["momentum"]).add_(update)
                weight.sub_(velocity, alpha=group["lr"])


def _trusted(weight: Tensor, decay: float) -> Tensor:
    assert weight.grad is not None
    update = weight.grad.add(weight, alpha=decay)
    size, change = weight.norm(), update.norm()
    return update.mul_(torch.where((size > 0) & (change > 0), LARS_TRUST * size / change, 1.0))


def make_optimizer(groups: Sequence[dict[str, Any]], recipe: Training) -> torch.optim.Optimizer:
    if not recipe.decay_norms_and_biases:
        matrices = [group | {"params": [p for p in group["params"] if p.ndim > 1]} for group in groups]
        vectors = [
            group | {"params": [p for p in group["params"] if p.ndim <= 1], "weight_decay": 0.0}
            for group in groups
        ]
        groups = matrices + vectors
    groups = [dict(group) for group in groups if group["params"]]
    fused = all(_can_fuse(parameter) for group in groups for parameter in group["params"])
    if recipe.optimizer == "lars":
        return LARS(groups, recipe.momentum, recipe.weight_decay)
    if recipe.optimizer == "sgd":
        optimizer = torch.optim.SGD(
            groups, momentum=recipe.momentum, weight_decay=recipe.weight_decay, fused=fused
        )
        # The fused step fails if only some parameters have had a gradient. Zeros give the same first step.
        for parameter in (p for group in groups for p in group["params"] if recipe.momentum):
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer
    kind = torch.optim.AdamW if recipe.optimizer == "adamw" else torch.optim.Adam
    return kind(groups, weight_decay=recipe.weight_decay, fused=fused)


def _can_fuse(parameter: Tensor) -> bool:
    dense = parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last)
    return dense and parameter.device.type in ("cpu", "cuda")


def rate_factor(recipe: Training, step: int, total: int, steps_per_epoch: int) -> float:
    """What multiplies every rate at this step. Having no state, it needs no checkpoint."""
    warmup, epochs = round(recipe.warmup * total), total // steps_per_epoch
    if step < warmup:
        return (step + 1) / warmup
    if recipe.schedule == "cosine":
        return (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2
    if recipe.schedule == "epoch-cosine":
        return (1 + math.cos(math.pi * (step // steps_per_epoch) * steps_per_epoch / total)) / 2
    if recipe.schedule == "quarter-cosine":
        return math.cos(QUARTER_WAVE * max(0, step // steps_per_epoch - 1) / max(1, epochs - 1))
    if recipe.schedule == "step" and step // steps_per_epoch >= max(1, round(recipe.step_at * epochs)):
        return STEP_FACTOR
    return 1.0
