"""The images that a model has trained on, through all its parents. No test or later task may repeat one."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clbench.data.dataset import Dataset, SplitName, is_among
from clbench.data.images import ImageSet


@dataclass(frozen=True)
class LearntImages:
    digests: dict[str, Tensor] = field(default_factory=dict)
    """SHA-256 digests of `pixels`, and for a set that was too large to decode, of `files`."""
    is_complete: bool = True
    """False for a model that descends from one which did not record them."""

    def plus(self, images: ImageSet) -> Self:
        kind, new = "files" if images.store.is_streamed else "pixels", torch.from_numpy(images.digests.copy())
        joined = torch.cat([self.digests.get(kind, new[:0]), new])
        return type(self)(self.digests | {kind: joined}, self.is_complete)

    def among(self, images: ImageSet, dataset: Dataset, split: SplitName) -> NDArray[np.bool_]:
        """For each of these own images, whether it has been learnt."""
        found = np.zeros(len(images), dtype=bool)
        for kind, learnt in self.digests.items():
            found |= is_among(dataset.digests_as(images, split, streamed=kind == "files"), learnt.numpy())
        return found
