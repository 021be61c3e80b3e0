"""What a loss is given: a batch, or with micro-batches or several processes a part of one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from clbench.data.images import Indices
from clbench.learning import distributed
from clbench.learning.context import TaskContext
from clbench.learning.device_images import DeviceImages, Picture, has_own_memory, uploaded
from clbench.learning.feeding import to_device
from clbench.learning.randomness import Position, random_at
from clbench.learning.shares import Share
from clbench.learning.views import DRAWS_PER_VIEW, View, draw_view


@dataclass(frozen=True, eq=False, kw_only=True)
class LabelledBatch:
    labels: Tensor
    """Places in the order of arrival, so they index the logits."""
    classes: range
    """The classes of the current task."""
    revisited: tuple[int, ...] = ()
    """The earlier classes of which the current task brings new images."""
    step: int = 0
    steps: int = 1
    """In `fit`, the steps taken so far and in all."""
    _position: Position = field(repr=False)
    _share: Share = field(repr=False)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def whole(self) -> int:
        """The images in the batch of which this may be a part."""
        return self._share.whole

    @property
    def opens_step(self) -> bool:
        """False for the later micro-batches of a step."""
        return self._share.together.start == 0

    def random(self, purpose: str) -> np.random.Generator:
        """A generator that depends only on this batch's position in the run and on `purpose`."""
        return random_at(*self._position, purpose)

    def gather(self, rows: Tensor) -> Tensor:
        """From one row for each of these images, those of all processes. Gradients flow back."""
        share = self._share
        if not share.is_spread:
            return rows
        around = [share.own.start - share.together.start, share.together.stop - share.own.stop]
        return distributed.summed(F.pad(rows, [0, 0] * (rows.ndim - 1) + around))

    def to_device(self, values: np.ndarray | Tensor) -> Tensor:
        """Unlike `Tensor.to`, this does not wait for the GPU."""
        return to_device(values, self.labels.device)


@dataclass(frozen=True, eq=False, kw_only=True)
class Batch(LabelledBatch):
    """What a loss is given: `images` and `labels` on the device, and the number of this `step`."""

    images: Tensor
    """Normalised, on the device."""
    gathered_digests: list[bytes]
    """The SHA-256 that identifies each image, in the order of `gather`."""
    extras: dict[str, list[Tensor]] = field(default_factory=dict)
    """In a draw from `Memory`, what was stored with each image."""
    extra_sizes: dict[str, int] = field(default_factory=dict)
    """How many numbers each of `extras` has in the whole draw."""
    _context: TaskContext = field(repr=False)
    _pictures: Sequence[Picture] = field(repr=False)
    _labels: Indices = field(repr=False)
    _on_device: DeviceImages | None = field(repr=False)

    def view(self, view: View, purpose: str) -> Tensor:
        """The same images under another augmentation. Give independent views different purposes."""
        context = self._context
        context.require_open()
        draws = self.random(f"view {purpose}").random((self.whole, DRAWS_PER_VIEW))[self._share.rows]
        pixels, digests = [p.pixels for p in self._pictures], [p.digest for p in self._pictures]
        with context.meter.watching(False), context.meter.phase("data"):
            return draw_view(view, pixels, digests, draws, context.transform, self._for_views)

    @cached_property
    def _for_views(self) -> DeviceImages | None:
        """Whole images, so that one copy serves all the views."""
        device = self._context.transform.device
        if self._on_device is None and has_own_memory(device):
            return uploaded([picture.pixels for picture in self._pictures], device)
        return self._on_device


class Contents(NamedTuple):
    """A process's own pictures and labels, and the digests of all that are worked on together."""

    pictures: Sequence[Picture]
    labels: Indices
    digests: list[bytes]


def make_batch(
    context: TaskContext, contents: Contents, position: Position, share: Share, *, augment: bool
) -> Batch:
    """It touches no shared state, so it can run ahead in another thread."""
    context.require_open()
    transform, pixels = context.transform, [picture.pixels for picture in contents.pictures]
    on_device = context.resident.find(contents.pictures)
    if augment:
        random = random_at(*position, "augmentation")
        images = transform.augmented(pixels, random, share.own.start, on_device)
    else:
        images = transform.plain(pixels, on_device)
    return Batch(
        images=images,
        labels=to_device(contents.labels.astype(np.int64), transform.device),
        classes=context.classes,
        revisited=context.revisited,
        gathered_digests=contents.digests,
        _context=context,
        _position=position,
        _share=share,
        _pictures=contents.pictures,
        _labels=contents.labels,
        _on_device=on_device,
    )
