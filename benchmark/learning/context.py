"""The harness's side of one call of `learn`, shared by a task and the tasks derived from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from clbench.data.images import ImageSet, Indices
from clbench.errors import RunError
from clbench.learning.checkpoints import Checkpoints
from clbench.learning.classifier import Classifier
from clbench.learning.device_images import ResidentImages
from clbench.learning.frozen import FeatureCache
from clbench.learning.journal import Journal
from clbench.learning.meter import Meter
from clbench.learning.method_state import MethodState
from clbench.learning.transforms import Transform


@dataclass
class Offers:
    """What the parts of one batch have offered to a Memory."""

    made: dict[int, int] = field(default_factory=dict)
    """For each part, the images of all its calls, counted for the whole batch."""
    taken: dict[int, tuple[int, dict[str, Any]]] = field(default_factory=dict)
    """By an image's turn: its place in the memory, and its slot."""


@dataclass
class TaskContext:
    method: Classifier
    state: MethodState
    seed: int
    index: int
    count: int
    class_count: int
    classes: range
    class_names: Sequence[str]
    revisited: tuple[int, ...]
    transform: Transform
    meter: Meter
    checkpoints: Checkpoints
    feature_cache: FeatureCache
    journal: Journal
    resident: ResidentImages
    """The run's training images, where they stay on the device."""
    micro_batch: int | None = None
    offers: dict[Any, Offers] = field(default_factory=dict)
    """What waits to enter each memory until all parts of the batch are done."""
    filled_memories: WeakSet[Any] = field(default_factory=WeakSet)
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
