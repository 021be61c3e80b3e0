"""Splits and subsets that are chosen by official file name, so that every copy gives the same images."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from clbench.data.dataset import TEST_FRACTION, Dataset
from clbench.data.source import Layout, Source
from clbench.data.splits import EmbeddedSample, Sample, Split


@dataclass(frozen=True)
class Portion:
    """Of each class, in the order of the SHA-256 of the file names less their suffixes."""

    share: float = 1.0
    at_most: int | None = None
    from_end: bool = False

    def of(self, ranked: list[int]) -> list[int]:
        count = max(1, round(self.share * len(ranked)))
        return (ranked[::-1] if self.from_end else ranked)[:count][: self.at_most]


def training_portion(at_most: int | None = None, share: float = 1 - TEST_FRACTION) -> Portion:
    """For a data set without an official split."""
    return Portion(share, at_most)


def held_out_portion(at_most: int | None = None) -> Portion:
    """From the other end, so that a subset tests only on images on which the whole set tests too."""
    return Portion(TEST_FRACTION, at_most, from_end=True)


@dataclass(frozen=True)
class ChosenSplit:
    whole: Split
    portion: Portion

    @property
    def identity(self) -> str:
        return f"{self.whole.identity} {self.portion}"

    def stamp(self) -> str:
        return self.whole.stamp()

    def count(self) -> int:
        return len(self._rows)

    def samples(self) -> Iterator[Sample]:
        return (sample for row, sample in enumerate(self.whole.samples()) if row in self._rows)

    @cached_property
    def _rows(self) -> set[int]:
        by_class = defaultdict(list)
        for row, sample in enumerate(self.whole.samples()):
            file = Path(sample.file_name if isinstance(sample, EmbeddedSample) else str(sample.image))
            by_class[sample.label].append((hashlib.sha256(file.stem.encode(errors="replace")).digest(), row))
        return {row for found in by_class.values() for row in self.portion.of([r for _, r in sorted(found)])}


def chosen_from(whole: Source, name: str, train: Portion, test: Portion) -> Source:
    """Both portions come from the training images where `whole` has no others."""

    def chosen(layout: Layout, _: Source, folder: Path) -> Dataset | None:
        if (copy := layout(whole, folder)) is None:
            return None
        parts = copy.splits["train"], copy.splits.get("test", copy.splits["train"])
        splits = {"train": ChosenSplit(parts[0], train), "test": ChosenSplit(parts[1], test)}
        return replace(copy, name=name, splits=splits)  # type: ignore[arg-type]

    layouts = [partial(chosen, layout) for layout in whole.layouts]
    return replace(whole, name=name, layouts=layouts, download_folder=whole.download_folder or whole.name)
