"""The processes that share one run under `torchrun`. With a single process, all of this does nothing."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from clbench.interrupts import Terminated
from clbench.learning.watchdog import exit_at_once, failing_together

# The others wait while the first process saves, or waits for a lock.
TIMEOUT = timedelta(hours=2)

T = TypeVar("T")


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


def follows_under_torchrun() -> bool:
    """Unlike `is_main`, this is known before and after the processes are joined."""
    return under_torchrun() and os.environ["RANK"] != "0"


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


class _Membership:
    """Only a group that clbench formed counts: a calling program may have one for work of its own."""

    size, rank = 1, 0
    exit_status = 0
    """Not 0 once this process has left its work with an error, perhaps alone."""


def size() -> int:
    return _Membership.size


def rank() -> int:
    return _Membership.rank


def is_main() -> bool:
    """The first process alone writes files."""
    return rank() == 0


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    if not under_torchrun():
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # It stays for later calls: torchrun's store does not let a group form twice.
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=TIMEOUT)
        atexit.register(_leave)
    _Membership.size, _Membership.rank = dist.get_world_size(), dist.get_rank()
    _Membership.exit_status = 0
    try:
        with failing_together():
            yield
    except BaseException as error:
        _Membership.exit_status = 128 + error.number if isinstance(error, Terminated) else 1
        raise
    finally:
        _Membership.size, _Membership.rank = 1, 0


def _leave() -> None:
    """With NCCL, taking the group down waits for the other processes, which may be waiting for this one."""
    uncaught = getattr(sys, "last_value", None) is not None
    if status := _Membership.exit_status or int(uncaught):
        exit_at_once(status)
    if dist.is_initialized():
        dist.destroy_process_group()


def barrier() -> None:
    if size() > 1:
        dist.barrier()


def from_main(value: T) -> T:
    """The first process's value, for all."""
    box = [value]
    if size() > 1:
        dist.broadcast_object_list(box)
    return box[0]


def gathered(value: T) -> list[T]:
    """Every process's value, by rank. Tensors within must be on the CPU."""
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value)
    return values


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(_: Any, *gradients: Tensor) -> Tensor:
        return summed(gradients[0])


def summed(tensor: Tensor) -> Tensor:
    """Over all processes. Gradients flow back to each."""
    return _Sum.apply(tensor) if size() > 1 else tensor


def interleaved(own: list[Tensor]) -> list[Tensor]:
    """All items in order, where process r made items r, r + size, and so on."""
    if size() == 1:
        return own
    parts = gathered([item.cpu() for item in own])
    return [parts[number % size()][number // size()] for number in range(sum(map(len, parts)))]
