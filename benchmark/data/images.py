"""Labelled images in canonical order, whatever holds their pixels."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
Indices = NDArray[np.int64]


def held_out(sizes: Indices, fraction: float) -> Indices:
    """How many images classes of these sizes give up."""
    return np.minimum(np.maximum(np.round(sizes * fraction), 1), np.maximum(sizes - 1, 0)).astype(np.int64)


class PixelStore(Protocol):
    @property
    def is_streamed(self) -> bool:
        """Whether `read` decodes files."""

    def read(self, rows: Sequence[int]) -> list[Pixels]:
        """The RGB images at these rows, each height x width x 3. Sizes may differ."""


@dataclass(frozen=True, eq=False)
class ImageSet:
    """A view of a store, ordered by label and then by digest, so the same from every source."""

    store: PixelStore
    rows: Indices
    labels: Indices
    """Official labels."""
    digests: NDArray[np.uint8]
    """One SHA-256 per image, as rows of 32 bytes."""

    @classmethod
    def in_canonical_order(cls, store: PixelStore, labels: Indices, digests: NDArray[np.uint8]) -> "ImageSet":
        words = np.ascontiguousarray(digests).view(">u8")
        rows = np.lexsort((*words.T[::-1], labels)).astype(np.int64)
        return cls(store, rows, labels[rows].astype(np.int64), digests[rows])

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, positions: Sequence[int] | Indices) -> list[Pixels]:
        return self.store.read(self.rows[np.asarray(positions, dtype=np.int64)].tolist())

    def batches(self, size: int) -> Iterator[list[Pixels]]:
        for start in range(0, len(self), size):
            yield self.read(range(start, min(start + size, len(self))))

    def select(self, which: Indices | NDArray[np.bool_]) -> "ImageSet":
        return replace(self, rows=self.rows[which], labels=self.labels[which], digests=self.digests[which])

    def of_classes(self, labels: Sequence[int]) -> "ImageSet":
        return self.select(np.isin(self.labels, labels))

    def by_class(self) -> Iterator["ImageSet"]:
        for positions in np.split(np.arange(len(self)), np.flatnonzero(np.diff(self.labels)) + 1):
            yield self.select(positions)

    def first_per_class(self, count: int) -> "ImageSet":
        return self.select(self._rank_in_class() < count)

    def split_off(self, fraction: float) -> tuple["ImageSet", "ImageSet"]:
        """Return (kept, held out). A class of two or more images is in both; a lone image is kept."""
        sizes = np.bincount(self.labels)[self.labels]
        kept = self._rank_in_class() < sizes - held_out(sizes, fraction)
        return self.select(kept), self.select(~kept)

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.labels.astype("<i8").tobytes() + self.digests.tobytes()).hexdigest()

    def _rank_in_class(self) -> Indices:
        return np.arange(len(self)) - np.searchsorted(self.labels, self.labels)
