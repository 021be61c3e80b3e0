"""What a method gets to learn from: training data only, and only while `learn` runs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from clbench.data.images import ImageSet, Indices, Pixels
from clbench.errors import RunError
from clbench.learning.checkpoints import Checkpoints
from clbench.learning.frozen import FeatureCache, Frozen, eval_mode, inference_batch_size
from clbench.learning.meter import FlopRate, Meter
from clbench.learning.method import Method
from clbench.learning.randomness import Position, random_at, seed_at
from clbench.learning.transforms import Transform
from clbench.learning.views import DRAWS_PER_VIEW, View, draw_view
from clbench.progress import progress_bar

if TYPE_CHECKING:
    from clbench.learning.embedded import EmbeddedTask
    from clbench.learning.memory import Memory

Selection = Sequence[int] | np.ndarray | Tensor


@dataclass
class Lesson:
    """The harness's side of one call of `learn`, shared by a task and the tasks derived from it."""

    method: Method
    seed: int
    index: int
    classes: range
    transform: Transform
    meter: Meter
    checkpoints: Checkpoints
    feature_cache: FeatureCache
    filled_memories: WeakSet["Memory"] = field(default_factory=WeakSet)
    history: Sequence[tuple[ImageSet, Indices]] | None = None
    """The images and labels of each earlier task, for a method that has declared Need.HISTORY."""
    history_bytes: int = 0
    budget: int | None = None
    """In pretraining, the images that calls of `fit` may still train on."""
    fit_calls: int = 0
    closed: bool = False

    def require_open(self) -> None:
        if self.closed:
            raise RunError(
                f"Task {self.index} was used after its learn() returned. Keep statistics in buffers, "
                "and old images in a clbench.Memory."
            )


@dataclass(frozen=True, eq=False, kw_only=True)
class LabelledBatch:
    labels: Tensor
    """Places in the order of arrival, so they index the logits."""
    classes: range
    """The classes of the current task."""
    step: int = 0
    steps: int = 1
    """In `fit`, the steps taken so far and in all."""
    _position: Position = field(repr=False)

    def __len__(self) -> int:
        return len(self.labels)

    def random(self, purpose: str) -> np.random.Generator:
        """A generator that depends only on this batch's position in the run and on `purpose`."""
        return random_at(*self._position, purpose)


@dataclass(frozen=True, eq=False, kw_only=True)
class Batch(LabelledBatch):
    images: Tensor
    """Normalised, on the device."""
    digests: list[bytes]
    """The SHA-256 that identifies each image."""
    extras: dict[str, list[Tensor]] = field(default_factory=dict)
    """In a draw from `Memory`, what was stored with each image."""
    _lesson: Lesson = field(repr=False)
    _pixels: list[Pixels] = field(repr=False)
    _labels: Indices = field(repr=False)

    def view(self, view: View, purpose: str) -> Tensor:
        """The same images under another augmentation. Give independent views different purposes."""
        self._lesson.require_open()
        draws = self.random(f"view {purpose}").random((len(self), DRAWS_PER_VIEW))
        with self._lesson.meter.watching(False):
            return draw_view(view, self._pixels, self.digests, draws, self._lesson.transform)


class Picture(NamedTuple):
    pixels: Pixels
    digest: bytes


def make_batch(
    lesson: Lesson, pictures: Sequence[Picture], labels: Indices, position: Position, *, augment: bool
) -> Batch:
    lesson.require_open()
    transform, pixels = lesson.transform, [picture.pixels for picture in pictures]
    with lesson.meter.watching(False):
        if augment:
            images = transform.augmented(pixels, random_at(*position, "augmentation"))
            lesson.meter.counts.train_images += len(pixels)
        else:
            images = transform.plain(pixels)
            lesson.meter.counts.inference_images += len(pixels)
    return Batch(
        images=images,
        labels=torch.tensor(labels, device=transform.device),
        classes=lesson.classes,
        digests=[picture.digest for picture in pictures],
        _lesson=lesson,
        _position=position,
        _pixels=pixels,
        _labels=labels,
    )


class Task:
    """The training images of one task. Labels are places in the order of arrival."""

    def __init__(
        self, lesson: Lesson, images: ImageSet, labels: Indices, remembered: Sequence[Picture] = ()
    ) -> None:
        self._lesson = lesson
        self._images = images
        self._remembered = list(remembered)
        self._labels = labels
        self.index = lesson.index
        self.classes = lesson.classes
        """The new classes. Logits before `classes.start` belong to earlier tasks."""
        self.device = lesson.transform.device

    def __len__(self) -> int:
        return len(self._labels)

    @property
    def labels(self) -> Tensor:
        """On the CPU, in the order of `features` and `map`."""
        self._lesson.require_open()
        return torch.tensor(self._labels)

    @property
    def budget(self) -> int | None:
        """In pretraining, the images that are left to train on."""
        return self._lesson.budget

    def generator(self, purpose: str) -> torch.Generator:
        """A CPU generator that depends only on the seed, the task and `purpose`."""
        return torch.Generator().manual_seed(seed_at(self._lesson.seed, self.index, "generator", purpose))

    def features(self) -> tuple[Tensor, Tensor]:
        """The method's `embed` of every image under the test transform, and the labels, on the device."""
        embed, labels = self._lesson.method.embed, self.labels.to(self.device)
        if isinstance(embed, Frozen) and not self._remembered:
            return self._lesson.feature_cache.features(embed, self._images), labels
        return self.map(lambda batch: embed(batch.images)), labels

    def embedded(self, views: int = 0) -> "EmbeddedTask":
        """The task as cached features, for `fit`: of `views` random crops, or for 0 the centre crop."""
        from clbench.learning.embedded import EmbeddedTask

        if self._remembered:
            raise RunError("Images from a Memory have no cached features. Call embedded on the task alone.")
        return EmbeddedTask(self._lesson, self._images, self._labels, views)

    def map(self, function: Callable[[Batch], Tensor], *, batch_size: int | None = None) -> Tensor:
        """Join `function`'s outputs over all images: test transform, eval mode, no gradients."""
        with torch.no_grad():
            return torch.cat(list(self._apply(function, batch_size)))

    def sum(self, function: Callable[[Batch], Tensor], *, batch_size: int | None = None) -> Tensor:
        """Add up `function`'s outputs over all images: test transform, eval mode, gradients allowed."""
        outputs = self._apply(function, batch_size)
        total = next(outputs).detach().clone()
        for output in outputs:
            total += output.detach()
        return total

    def select(self, which: Selection) -> "Task":
        """The task cut down to these positions, or to a boolean mask. Images keep their order."""
        mask = np.zeros(len(self), dtype=bool)
        mask[as_positions(which)] = True
        own, kept = mask[: len(self._images)], np.flatnonzero(mask[len(self._images) :])
        return Task(
            self._lesson, self._images.select(own), self._labels[mask], [self._remembered[i] for i in kept]
        )

    def with_memory(self, memory: "Memory") -> "Task":
        """This task's images, followed by those in `memory` now."""
        labels = np.concatenate([self._labels, memory.labels.numpy()])
        return Task(self._lesson, self._images, labels, [*self._remembered, *memory._pictures()])

    def _read(self, positions: Indices) -> list[Picture]:
        self._lesson.require_open()
        count = len(self._images)
        stored = positions[positions < count]
        own = map(Picture, self._images.read(stored), map(bytes, self._images.digests[stored]))
        return [next(own) if at < count else self._remembered[at - count] for at in positions.tolist()]

    def _batch(self, positions: Indices, position: Position, *, augment: bool) -> Batch:
        return make_batch(
            self._lesson, self._read(positions), self._labels[positions], position, augment=augment
        )

    def _apply(self, function: Callable[[Batch], Tensor], batch_size: int | None) -> Iterator[Tensor]:
        if not len(self):
            raise RunError("A pass over a task needs at least one image, but this selection is empty.")
        lesson, rate = self._lesson, FlopRate()
        size = batch_size or inference_batch_size(lesson.transform)
        with eval_mode(lesson.method), progress_bar(f"Task {self.index + 1}, one pass", len(self)) as advance:
            for start in range(0, len(self), size):
                positions = np.arange(start, min(start + size, len(self)))
                batch = self._batch(positions, (lesson.seed, self.index, "pass", start), augment=False)
                with lesson.meter.charged(len(batch), rate):
                    output = function(batch)
                yield output
                advance(len(batch))


def as_positions(which: Selection) -> Indices:
    array = which.cpu().numpy() if isinstance(which, Tensor) else np.asarray(which)
    return np.flatnonzero(array) if array.dtype == bool else array.astype(np.int64)
