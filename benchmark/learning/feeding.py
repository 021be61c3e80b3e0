"""Gets images to the device in time: made ahead, copied without waiting, or kept there."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, cached_property, partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from clbench.data.images import ImageSet, Indices, Pixels

BATCHES_AHEAD = 2
_BYTES_WORTH_A_STREAM = 2**20

Given = TypeVar("Given")
Made = TypeVar("Made")

ALWAYS_FITS_BYTES = 2**28
# ViT-B/16 at a batch of 128 must still fit beside the images.
BYTES_LEFT_FOR_TRAINING = 16 * 2**30
MAX_SHARE_OF_MEMORY = 1 / 4
IMAGES_PER_UPLOAD = 256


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


class Picture(NamedTuple):
    pixels: Pixels
    digest: bytes


class DeviceImages(NamedTuple):
    content: Tensor
    """The bytes of images, one after the other, and then spare room for a row of the widest."""
    starts: Indices

    def part(self, which: slice) -> "DeviceImages":
        return DeviceImages(self.content, self.starts[which])

    def windows(self, shapes: Indices, corners: Indices, height: int, width: int) -> Tensor:
        """images x height x width x 3, from each image's corner. Past its edges come arbitrary pixels."""
        rows = np.minimum(corners[:, :1] + np.arange(height), shapes[:, :1] - 1)
        row_starts = self.starts[:, None] + 3 * (rows * shapes[:, 1:] + corners[:, 1:])
        from_every_byte = self.content.unfold(0, 3 * width, 1)
        return from_every_byte[to_device(row_starts, self.content.device)].unflatten(2, (width, 3))


def has_own_memory(device: torch.device) -> bool:
    return device.type not in ("cpu", "mps")


def uploaded(pixels: Sequence[Pixels], device: torch.device) -> DeviceImages:
    ends = np.cumsum([0, *(image.size for image in pixels)])
    staging = torch.empty(ends[-1] + _spare(pixels), dtype=torch.uint8, pin_memory=device.type == "cuda")
    buffer = staging.numpy()
    for image, start in zip(pixels, ends.tolist(), strict=False):
        buffer[start : start + image.size].reshape(image.shape)[:] = image
    return DeviceImages(to_device(staging, device), ends[:-1])


def _spare(pixels: Sequence[Pixels]) -> int:
    return 3 * max((image.shape[1] for image in pixels), default=0)


def room_for_images(device: torch.device) -> int:
    if device.type != "cuda":
        return ALWAYS_FITS_BYTES
    free, total = torch.cuda.mem_get_info(device)
    free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return max(ALWAYS_FITS_BYTES, min(free - BYTES_LEFT_FOR_TRAINING, int(MAX_SHARE_OF_MEMORY * total)))


class ResidentImages:
    """A set that stays on the device from its first use, if it fits.

    Pictures are found by content, so those that come back from a replay memory are found too.
    """

    def __init__(self, images: ImageSet, device: torch.device) -> None:
        self._images, self._device = images, device

    def find(self, pictures: Sequence[Picture]) -> DeviceImages | None:
        """Where these pictures lie on the device, if all of them do."""
        if not has_own_memory(self._device):
            return None
        content, known = self._kept
        starts = [known.get((digest, pixels.shape)) for pixels, digest in pictures]
        if content is None or None in starts:
            return None
        return DeviceImages(content, np.array(starts, dtype=np.int64))

    @cached_property
    def _kept(self) -> tuple[Tensor | None, dict[tuple[bytes, tuple[int, ...]], int]]:
        if self._images.store.is_streamed:
            return None, {}
        pictures = pictures_of(self._images, np.arange(len(self._images)))
        pixels = [picture.pixels for picture in pictures]
        starts = np.cumsum([0, *(image.size for image in pixels)]).tolist()
        if (size := starts[-1] + _spare(pixels)) > room_for_images(self._device):
            return None, {}
        content = torch.empty(size, dtype=torch.uint8, device=self._device)
        for first in range(0, len(pixels), IMAGES_PER_UPLOAD):
            last = min(first + IMAGES_PER_UPLOAD, len(pixels))
            place = content[starts[first] : starts[last]]
            place.copy_(uploaded(pixels[first:last], self._device).content[: len(place)])
        keys = ((digest, image.shape) for image, digest in pictures)
        return content, dict(zip(keys, starts, strict=False))


def pictures_of(images: ImageSet, positions: Indices) -> list[Picture]:
    return list(map(Picture, images.read(positions), map(bytes, images.digests[positions])))
