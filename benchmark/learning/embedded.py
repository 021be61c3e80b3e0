"""A task as cached features, so that training a head costs no pass through the backbone."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from clbench.data.images import ImageSet, Indices
from clbench.errors import RunError
from clbench.learning.batch import LabelledBatch
from clbench.learning.context import TaskContext
from clbench.learning.feeding import to_device
from clbench.learning.frozen import Frozen
from clbench.learning.randomness import Position, random_at
from clbench.learning.shares import Share


@dataclass(frozen=True, eq=False, kw_only=True)
class FeatureBatch(LabelledBatch):
    """A batch with cached `features` in place of images."""

    features: Tensor


class EmbeddedTask:
    """`fit` takes it in place of a task, and gives the loss one random view of each image, as features."""

    _overlaps = False

    def __init__(self, context: TaskContext, images: ImageSet, labels: Indices, views: int) -> None:
        context.require_open()
        if not isinstance(context.method.embed, Frozen):
            raise RunError("Cached features need `self.embed = clbench.Frozen(backbone)` in __init__.")
        self._context, self._labels, self._frozen = context, labels, context.method.embed
        self._views: list[int | None] = [*range(views)] or [None]
        self.index, self.classes, self.device = context.index, context.classes, context.transform.device
        cache = context.feature_cache
        with context.meter.phase("passes"):
            self._features = torch.stack([cache.features(self._frozen, images, view) for view in self._views])
        if context.history is not None:
            kept = len(labels) + sum(len(earlier) for _, earlier in context.history)
            context.history_bytes = kept * self._features[:, 0].nbytes

    def __len__(self) -> int:
        return len(self._labels)

    def recall(self, batch: FeatureBatch, per_task: int) -> FeatureBatch:
        """`per_task` different images of each earlier task, drawn from all its training images."""
        self._context.require_open()
        if not self._earlier:
            raise RunError("The first task has nothing to recall. Check `if task.index:` first.")
        random, features, labels = batch.random("recall"), [], []
        for of_task, its_labels in self._earlier:
            positions = random.choice(len(its_labels), min(per_task, len(its_labels)), replace=False)
            features.append(_pick(of_task, positions, random))
            labels.append(its_labels[positions])
        self._context.meter.counts.train_images += sum(map(len, labels))
        return self._as_batch(torch.cat(features), np.concatenate(labels), (*batch._position, "recall"))

    @cached_property
    def _earlier(self) -> list[tuple[Tensor, Indices]]:
        """They were paid for in their own tasks, and are charged as state since."""
        if self._context.history is None:
            raise RunError("recall reads all earlier data. Declare `needs = frozenset({Need.HISTORY})`.")
        cache = self._context.feature_cache
        return [
            (torch.stack([cache.uncharged(self._frozen, images, view) for view in self._views]), labels)
            for images, labels in self._context.history
        ]

    def _batch(
        self, positions: Indices, position: Position, *, augment: bool, share: Share | None = None
    ) -> FeatureBatch:
        self._context.require_open()
        features = _pick(self._features, positions, random_at(*position, "views"))
        return self._as_batch(features, self._labels[positions], position)

    def _as_batch(self, features: Tensor, labels: Indices, position: Position) -> FeatureBatch:
        on_device, share = to_device(labels, self.device), Share.of_all(len(labels))
        return FeatureBatch(
            features=features,
            labels=on_device,
            classes=self.classes,
            revisited=self._context.revisited,
            _position=position,
            _share=share,
        )


def _pick(features: Tensor, positions: Indices, random: np.random.Generator) -> Tensor:
    views, images, _ = features.shape
    rows = random.integers(views, size=len(positions)) * images + positions
    return features.flatten(0, 1).index_select(0, to_device(rows, features.device))
