"""Optimisers and learning-rate schedules, from a recipe."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from clbench.protocol.settings import Training

STEP_FACTOR = 0.1


def make_optimizer(groups: Sequence[dict[str, Any]], recipe: Training) -> torch.optim.Optimizer:
    if not recipe.decay_norms_and_biases:
        matrices = [group | {"params": [p for p in group["params"] if p.ndim > 1]} for group in groups]
        vectors = [
            group | {"params": [p for p in group["params"] if p.ndim <= 1], "weight_decay": 0.0}
            for group in groups
        ]
        groups = matrices + vectors
    groups = [dict(group) for group in groups if group["params"]]
    fused = all(p.device.type in ("cpu", "cuda") and p.is_contiguous() for g in groups for p in g["params"])
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=recipe.momentum, weight_decay=recipe.weight_decay)
    kind = torch.optim.AdamW if recipe.optimizer == "adamw" else torch.optim.Adam
    return kind(groups, weight_decay=recipe.weight_decay, fused=fused)


def rate_factor(recipe: Training, step: int, steps_per_epoch: int) -> float:
    """What multiplies every rate at this step. Having no state, it needs no checkpoint."""
    total = recipe.epochs * steps_per_epoch
    warmup = round(recipe.warmup * total)
    if step < warmup:
        return (step + 1) / warmup
    if recipe.schedule == "cosine":
        return (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2
    if recipe.schedule == "step" and step // steps_per_epoch >= max(1, round(recipe.step_at * recipe.epochs)):
        return STEP_FACTOR
    return 1.0
