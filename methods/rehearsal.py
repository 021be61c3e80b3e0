"""What the methods that keep old images share."""

from typing import ClassVar

import torch
from torch import Tensor

from clbench import Backbone, Memory, Need, Recipe, Settings, Task, from_recipe
from clbench.methods.slow_learner import SlowLearner


class RehearsalRecipe(Recipe):
    memory_size: int = from_recipe(1000, ge=0)


class Rehearsal(SlowLearner):
    Config: ClassVar[type[Settings]] = RehearsalRecipe
    needs = frozenset({Need.MEMORY})

    def __init__(self, backbone: Backbone, config: RehearsalRecipe) -> None:
        super().__init__(backbone, config)
        self.memory = Memory(config.memory_size)


def rank_in_class(labels: Tensor) -> Tensor:
    """For each entry, how many earlier entries have its label."""
    in_order, order = labels.sort(stable=True)
    ranks = torch.empty_like(labels)
    ranks[order] = torch.arange(len(labels)) - torch.searchsorted(in_order, in_order)
    return ranks


def rebalance(memory: Memory, task: Task) -> None:
    """Share the memory evenly among the seen classes, with random images of the new ones.

    Classes take turns, so a small class leaves its spare room to the others. A known class with new
    images gives them one task's share of its room.
    """
    shuffled = torch.randperm(len(task), generator=task.generator("exemplars"))
    held = len(memory)
    labels = torch.cat([memory.labels, task.labels[shuffled]])
    turns = torch.cat([rank_in_class(labels[:held]), rank_in_class(labels[held:]) * max(1, task.index)])
    mixed = turns.argsort(stable=True)
    ranks = torch.empty_like(labels)
    ranks[mixed] = rank_in_class(labels[mixed])
    chosen = ranks.argsort(stable=True)[: memory.capacity].sort().values
    old, new = chosen[chosen < held], chosen[chosen >= held]
    memory.keep(old)
    memory.add(task, shuffled[new - held])
    if task.revisited:
        # Mixed, so that the next cut takes from every task alike.
        memory.keep(ranks[chosen].argsort(stable=True))
