"""The precision and compilation of a backbone. All that comes after the backbone stays in float32."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import torch
import torch._dynamo
from torch import Tensor, nn

_NAMES = {None: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}


@dataclass(eq=False)
class Arithmetic:
    device_type: str = "cpu"
    dtype: torch.dtype | None = None
    """None is float32, without autocast."""
    may_compile: bool = False
    compiling: bool = False
    """`fit` sets it for full batches, so that no other shape costs a compilation."""
    has_compiled: bool = False

    def __deepcopy__(self, _: Any) -> Self:
        """A teacher or a target follows the backbone that it was copied from."""
        return self

    @property
    def name(self) -> str:
        return _NAMES[self.dtype]

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.dtype is None else torch.autocast(self.device_type, self.dtype)

    def weights_cast_once(self) -> AbstractContextManager[Any]:
        """For a pass that changes no weight: autocast keeps its casts until the outermost context ends."""
        return nullcontext() if self.dtype is None else torch.autocast(self.device_type, enabled=False)

    @contextmanager
    def in_float32(self) -> Iterator[None]:
        dtype, self.dtype = self.dtype, None
        try:
            yield
        finally:
            self.dtype = dtype

    def apply(self, net: nn.Module, images: Tensor) -> Tensor:
        if self.dtype is None and not self.compiling:
            return net(images)
        self.has_compiled |= self.compiling
        with self.autocast():
            return (_compiled_call() if self.compiling else _call)(net, images).float()


def _call(net: nn.Module, images: Tensor) -> Tensor:
    return net(images)


@cache
def _compiled_call() -> Callable[[nn.Module, Tensor], Tensor]:
    """One graph serves every task, copy and run, because the growing head is not in it."""
    # Or a graph made before a method added a hook would go on ignoring it.
    torch._dynamo.config.skip_nnmodule_hook_guards = False
    return torch.compile(_call, dynamic=False)
