"""Replay memory: the one place where old images may survive, and where they are counted."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clbench.errors import RunError
from clbench.learning.task import Batch, Picture, Selection, Task, as_positions, make_batch


class MemoryLimitError(RunError):
    """A method keeps more images than it may."""


class Memory(nn.Module):
    """At most `capacity` un-augmented images, with their labels and any tensors stored beside them."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity
        self._slots: list[dict[str, Any]] = []
        self._offered = 0

    def __len__(self) -> int:
        return len(self._slots)

    @property
    def labels(self) -> Tensor:
        return torch.tensor([slot["label"] for slot in self._slots], dtype=torch.int64)

    def add(self, task: Task, which: Selection) -> None:
        """Append these images of the task, in the order given."""
        positions = as_positions(which)
        task._lesson.filled_memories.add(self)
        if len(self) + len(positions) > self.capacity:
            raise MemoryLimitError(
                f"Adding {len(positions)} images would overfill a Memory that holds {len(self)} of "
                f"{self.capacity}. Make room with memory.keep(...) first, or use memory.offer(batch)."
            )
        for picture, label in zip(task._read(positions), task._labels[positions].tolist(), strict=True):
            self._slots.append(_slot(picture, label, {}))

    def keep(self, which: Selection) -> None:
        """Drop all images but these."""
        self._slots = [self._slots[position] for position in as_positions(which).tolist()]

    def offer(self, batch: Batch, **extras: Tensor) -> None:
        """Reservoir sampling: every image ever offered is equally likely to be held.

        Each of `extras` has one row per image, and comes back in a draw's `extras`.
        """
        batch._lesson.require_open()
        batch._lesson.filled_memories.add(self)
        for row, draw in enumerate(batch.random("reservoir").random(len(batch)).tolist()):
            self._offered += 1
            place = len(self) if len(self) < self.capacity else int(draw * self._offered)
            if place < self.capacity:
                stored = {name: values[row].detach().clone() for name, values in extras.items()}
                picture = Picture(batch._pixels[row], batch.digests[row])
                self._slots[place : place + 1] = [_slot(picture, int(batch._labels[row]), stored)]

    def sample(self, batch: Batch, size: int, purpose: str = "replay") -> Batch:
        """Up to `size` different images, augmented afresh. Give independent draws different purposes."""
        if not self._slots:
            raise RunError("Cannot sample from an empty Memory. Check `if len(memory):` first.")
        chosen = batch.random(purpose).choice(len(self), min(size, len(self)), replace=False)
        slots = [self._slots[position] for position in chosen.tolist()]
        pictures, labels = list(map(_picture, slots)), np.array([slot["label"] for slot in slots])
        drawn = make_batch(batch._lesson, pictures, labels, (*batch._position, purpose), augment=True)
        device = drawn.images.device
        extras = {name: [slot["extras"][name].to(device) for slot in slots] for name in slots[0]["extras"]}
        return replace(drawn, extras=extras, step=batch.step, steps=batch.steps)

    def get_extra_state(self) -> dict[str, Any]:
        return {"slots": list(self._slots), "offered": self._offered}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._slots, self._offered = list(state["slots"]), state["offered"]

    def _pictures(self) -> list[Picture]:
        return list(map(_picture, self._slots))


def _slot(picture: Picture, label: int, extras: dict[str, Tensor]) -> dict[str, Any]:
    pixels = torch.from_numpy(np.array(picture.pixels))
    return {"pixels": pixels, "digest": picture.digest.hex(), "label": label, "extras": extras}


def _picture(slot: dict[str, Any]) -> Picture:
    return Picture(slot["pixels"].numpy(), bytes.fromhex(slot["digest"]))
