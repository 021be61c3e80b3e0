"""Classes of several data sets as one data set, whose labels run on from part to part."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clbench.data.dataset import Dataset, SplitName
from clbench.data.images import ImageSet, Pixels
from clbench.errors import InputError


class Part(NamedTuple):
    dataset: Dataset
    labels: Sequence[int]
    train_per_class: int | None
    test_per_class: int | None


@dataclass(frozen=True)
class JoinedStore:
    parts: Sequence[ImageSet]

    @property
    def is_streamed(self) -> bool:
        return any(part.store.is_streamed for part in self.parts)

    def read(self, rows: Sequence[int]) -> list[Pixels]:
        starts, wanted = np.cumsum([0, *map(len, self.parts)]), np.asarray(rows, dtype=np.int64)
        owners = np.searchsorted(starts, wanted, side="right") - 1
        read = [iter(part.read(wanted[owners == at] - starts[at])) for at, part in enumerate(self.parts)]
        return [next(read[owner]) for owner in owners.tolist()]


@dataclass(frozen=True)
class JoinedDataset(Dataset):
    parts: Sequence[Part] = ()

    @classmethod
    def of(cls, parts: Sequence[Part]) -> "JoinedDataset":
        for dataset, labels, *_ in parts:
            if dataset.domains:
                raise InputError(
                    f"{dataset.name} has domains, so it cannot be a stage. Choose another data set."
                )
            if max(labels) >= len(dataset.class_names):
                raise InputError(
                    f"A stage lists the class {max(labels)} of {dataset.name}, whose labels run from 0 to "
                    f"{len(dataset.class_names) - 1}. Mend its `classes`."
                )
        return cls(
            name=" + ".join(part.dataset.name for part in parts),
            location="; ".join(dict.fromkeys(part.dataset.location for part in parts)),
            class_names=[name for part in parts for name in part.dataset.classes_of(part.labels)],
            splits={},
            parts=parts,
        )

    def load(self, split: SplitName, max_side: int) -> ImageSet:
        sets, labels, first = [], [], 0
        for part in self.parts:
            images = part.dataset.load(split, max_side).of_classes(part.labels)
            count = part.train_per_class if split == "train" else part.test_per_class
            sets.append(images.first_per_class(count or len(images)))
            places = np.zeros(max(part.labels) + 1, dtype=np.int64)
            places[list(part.labels)] = first + np.arange(len(part.labels))
            labels.append(places[sets[-1].labels])
            first += len(part.labels)
        digests = np.concatenate([images.digests for images in sets])
        return ImageSet.in_canonical_order(JoinedStore(sets), np.concatenate(labels), digests)

    def deviations(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(found for part in self.parts for found in part.dataset.deviations()))
