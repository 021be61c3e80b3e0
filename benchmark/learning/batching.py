"""Which images each step of `fit` trains on, and how micro-batches and processes divide them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count

import numpy as np

from clbench.learning.randomness import Position, random_at


def batch_bounds(images: int, batch_size: int) -> list[tuple[int, int]]:
    """A lone last image joins the batch before it, because BatchNorm cannot train on one."""
    starts = list(range(0, images, batch_size))
    if len(starts) > 1 and batch_size > 1 and images - starts[-1] == 1:
        starts.pop()
    return list(zip(starts, [*starts[1:], images], strict=True))


@dataclass(frozen=True)
class Epochs:
    """Whole passes over the images, each in an order of its own."""

    images: int
    batch_size: int
    epochs: int
    position: Position

    @cached_property
    def _bounds(self) -> list[tuple[int, int]]:
        return batch_bounds(self.images, self.batch_size)

    @property
    def steps_per_epoch(self) -> int:
        return len(self._bounds)

    @property
    def steps(self) -> int:
        return self.epochs * len(self._bounds)

    def batches(self, first_step: int) -> Iterator[np.ndarray]:
        first_epoch, done = divmod(first_step, len(self._bounds))
        for epoch in range(first_epoch, self.epochs):
            order = _order(self.images, self.position, epoch)
            yield from (order[start:stop] for start, stop in self._bounds[done:])
            done = 0


@dataclass(frozen=True)
class Budget:
    """Exactly `budget` images. Batches run on from one pass into the next, so data sets of any size get
    the same steps."""

    images: int
    batch_size: int
    budget: int
    position: Position

    steps_per_epoch = 1
    """A schedule counts steps here, because a budget may end within a pass."""

    @cached_property
    def _bounds(self) -> list[tuple[int, int]]:
        return batch_bounds(self.budget, self.batch_size)

    @property
    def steps(self) -> int:
        return len(self._bounds)

    def batches(self, first_step: int) -> Iterator[np.ndarray]:
        first_epoch, done = divmod(first_step * self.batch_size, self.images)
        orders = (_order(self.images, self.position, epoch) for epoch in count(first_epoch))
        waiting = next(orders)[done:]
        for start, stop in self._bounds[first_step:]:
            while len(waiting) < stop - start:
                waiting = np.concatenate([waiting, next(orders)])
            yield waiting[: stop - start]
            waiting = waiting[stop - start :]


def _order(images: int, position: Position, epoch: int) -> np.ndarray:
    return random_at(*position, "order", epoch).permutation(images)


@dataclass(frozen=True)
class Share:
    """Rows of a batch."""

    own: range
    together: range
    """Those that all processes work on at this moment. They share BatchNorm statistics and negatives."""
    whole: int
    is_spread: bool = False
    """False where every process has all of `together`."""

    @classmethod
    def of_all(cls, images: int) -> "Share":
        return cls(range(images), range(images), images)

    @property
    def is_whole(self) -> bool:
        return len(self.own) == self.whole and not self.is_spread

    @property
    def rows(self) -> slice:
        return slice(self.own.start, self.own.stop)

    def of(self, images: int) -> "Share":
        """The like share of another batch. It can be empty."""
        own, together = (
            range(images * part.start // self.whole, images * part.stop // self.whole)
            for part in (self.own, self.together)
        )
        return Share(own, together, images, self.is_spread)


def shares_of(images: int, micro_batch: int | None, rank: int, processes: int) -> list[Share]:
    shares = []
    for start, stop in batch_bounds(images, micro_batch * processes if micro_batch else images):
        count = stop - start
        if processes == 1 or count < processes:
            shares.append(Share(range(start, stop), range(start, stop), images))
        else:
            own = range(start + count * rank // processes, start + count * (rank + 1) // processes)
            shares.append(Share(own, range(start, stop), images, is_spread=True))
    return shares
