"""Finds what a method carries outside its `state_dict`, where no checkpoint or byte count sees it."""

from collections import deque
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType, ModuleType

import numpy as np
from torch import Tensor, nn

from clbench.learning.state import digest, tensors_in
from clbench.learning.task import Batch, Task

_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_DEPTH = 6


def plain_attributes(method: nn.Module) -> dict[str, object]:
    return {
        f"self.{path}.{name}".replace("..", "."): value
        for path, module in method.named_modules()
        for name, value in vars(module).items()
        if name not in _MODULE_INTERNALS
    }


def unsaved_arrays(method: nn.Module) -> dict[str, str]:
    """For each plain attribute that reaches arrays outside the state, a digest of them."""
    known = {id(item) for item in (*tensors_in(method.state_dict(keep_vars=True)), *method.modules())}
    found = {
        name: list(_arrays(value, set(known), _DEPTH)) for name, value in plain_attributes(method).items()
    }
    for path, module in method.named_modules():
        for name in module._non_persistent_buffers_set:
            found[f"self.{path}.{name}".replace("..", ".")] = list(_arrays(getattr(module, name), set(), 1))
    return {name: digest(arrays) for name, arrays in found.items() if arrays}


def image_buffers(method: nn.Module, image_size: int) -> list[str]:
    """Buffers shaped like a batch of inputs."""
    shape = (3, image_size, image_size)
    return [
        f"self.{name}"
        for name, buffer in method.named_buffers()
        if buffer.shape[1:] == shape and len(buffer) > 1
    ]


def _arrays(value: object, seen: set[int], depth: int) -> Iterator[Tensor | str]:
    if id(value) in seen or depth == 0 or isinstance(value, type | ModuleType | FunctionType | MethodType):
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        # A lone number is a logged loss more often than state; if it matters, the rebuilt method differs.
        if value.numel() > 1:
            yield value
    elif isinstance(value, np.ndarray):
        yield value.tobytes().hex()
    elif isinstance(value, Batch):
        yield value.images
    elif isinstance(value, Mapping | list | tuple | set | deque):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _arrays(item, seen, depth - 1)
    elif hasattr(value, "__dict__") and not isinstance(value, Task):
        yield from _arrays(vars(value), seen, depth - 1)
