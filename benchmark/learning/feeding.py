"""Gets images to the device without making the host wait for it, or it for the host."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from clbench.data.images import ImageSet

BATCHES_AHEAD = 2
_BYTES_WORTH_A_STREAM = 2**20

Given = TypeVar("Given")
Made = TypeVar("Made")


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory would make the host wait until the GPU is idle."""
    tensor = torch.from_numpy(np.ascontiguousarray(values)) if isinstance(values, np.ndarray) else values
    if device.type != "cuda" or tensor.device.type != "cpu" or not tensor.numel():
        return tensor.to(device)
    if tensor.nbytes < _BYTES_WORTH_A_STREAM:
        return tensor.pin_memory().to(device, non_blocking=True)
    computing, copying = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copying):
        copy = tensor.pin_memory().to(device, non_blocking=True)
    computing.wait_stream(copying)
    copy.record_stream(computing)
    return copy


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def overlaps(images: ImageSet, device: torch.device) -> bool:
    """On a CPU a second thread only takes cores from the first, unless it waits for a disk."""
    return device.type == "cuda" or (device.type == "cpu" and images.store.is_streamed)


def made_ahead(
    make: Callable[[Given], Made], items: Iterable[Given], device: torch.device, *, wanted: bool
) -> Generator[Made, None, None]:
    """`map`, with a thread that keeps a few results ready if `wanted`."""
    if not wanted:
        yield from map(make, items)
        return
    pending: deque[Future[Made]] = deque()
    # A new thread's current GPU is the first, whichever the run is on.
    pool = ThreadPoolExecutor(
        1, initializer=partial(torch.cuda.set_device, device) if device.type == "cuda" else None
    )
    try:
        for item in items:
            pending.append(pool.submit(make, item))
            if len(pending) > BATCHES_AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
