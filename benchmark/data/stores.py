"""Turn a split into an ImageSet: decoded once into the cache, or indexed once and decoded when read."""

import hashlib
import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import ClassVar

import numpy as np

from clbench.cores import usable_cores
from clbench.data.decode import decode, open_image, shrink
from clbench.data.images import ImageSet, Pixels, PixelStore
from clbench.data.packs import Entry, Pack, cached_pack, open_pack, pack_path
from clbench.data.splits import FileSplit, Sample, Split
from clbench.errors import InputError, raise_together
from clbench.files import read_bytes
from clbench.progress import progress_bar

BATCH = 32
MAX_THREADS = 8
MAX_STREAMING_THREADS = 32
MAX_REPORTED = 10

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DecodedStore:
    is_streamed: ClassVar[bool] = False
    pack: Pack

    def read(self, rows: Sequence[int]) -> list[Pixels]:
        """Read-only views of the file, so that a batch is copied only once, to where it is needed."""
        shapes = self.pack.table[["height", "width"]][list(rows)].tolist()
        return [self.pack.content(row).reshape(*shape, 3) for row, shape in zip(rows, shapes, strict=True)]


@dataclass(frozen=True)
class StreamedStore:
    is_streamed: ClassVar[bool] = True
    pack: Pack
    holds_paths: bool
    """Else the pack holds the encoded images themselves: Parquet cannot serve single rows quickly."""
    max_side: int
    source: str

    def read(self, rows: Sequence[int]) -> list[Pixels]:
        # Pillow releases the interpreter's lock while it decodes and resizes.
        with ThreadPoolExecutor(max(1, min(usable_cores(), MAX_STREAMING_THREADS, len(rows)))) as pool:
            return list(pool.map(lambda row: shrink(self._decode(row), self.max_side), rows))

    def _decode(self, row: int) -> Pixels:
        content = self.pack.content(row).tobytes()
        if not self.holds_paths:
            return decode(content, f"{row} of {self.source}")
        path = Path(os.fsdecode(content))
        return decode(_encoded(path), str(path))


def load_decoded(split: Split, max_side: int, title: str) -> ImageSet:
    path = pack_path([split.identity, max_side], split.stamp())
    pack = cached_pack(path, lambda: _convert(split, partial(_decoded_entry, max_side), f"Decoding {title}"))
    return _image_set(DecodedStore(pack), pack)


def load_streamed(split: Split, max_side: int, title: str) -> ImageSet:
    pack = cached_pack(_index_path(split), lambda: _convert(split, _index_entry, f"Indexing {title}"))
    return _image_set(StreamedStore(pack, isinstance(split, FileSplit), max_side, split.identity), pack)


def count_streamed(split: Split) -> int:
    """The index knows, which saves listing a million files."""
    pack = open_pack(_index_path(split))
    return len(pack.table) if pack else split.count()


def _index_path(split: Split) -> Path:
    return pack_path([split.identity, "index"], split.stamp())


def _image_set(store: PixelStore, pack: Pack) -> ImageSet:
    return ImageSet.in_canonical_order(store, pack.table["label"].astype(np.int64), pack.table["digest"])


def _encoded(image: Path | bytes) -> bytes:
    return image if isinstance(image, bytes) else read_bytes(image)


def _decoded_entry(max_side: int, sample: Sample) -> Entry:
    image = sample.image
    pixels = image if isinstance(image, np.ndarray) else decode(_encoded(image), sample.name)
    digest = hashlib.sha256(np.ascontiguousarray(pixels).data).digest()
    small = shrink(pixels, max_side)
    return Entry(small.tobytes(), sample.label, digest, small.shape[0], small.shape[1])


def _index_entry(sample: Sample) -> Entry:
    assert not isinstance(sample.image, np.ndarray), "arrays are never streamed"
    encoded = _encoded(sample.image)
    open_image(encoded, sample.name)
    content = os.fsencode(sample.image) if isinstance(sample.image, Path) else encoded
    return Entry(content, sample.label, hashlib.sha256(encoded).digest())


def _convert(split: Split, convert: Callable[[Sample], Entry], title: str) -> Iterator[Entry]:
    """Convert all samples, and report bad ones together so that users can mend them in one go."""

    def attempt(batch: list[Sample]) -> list[Entry | str]:
        results: list[Entry | str] = []
        for sample in batch:
            try:
                results.append(convert(sample))
            except InputError as error:
                results.append(str(error))
        return results

    count = split.count()
    _log.info("%s (%s images), once", title, f"{count:,}")
    problems: list[str] = []
    with progress_bar(title, count) as advance:
        for results in _in_threads(attempt, split.samples()):
            problems += (result for result in results if isinstance(result, str))
            if len(problems) >= MAX_REPORTED:
                break
            yield from (result for result in results if isinstance(result, Entry))
            advance(len(results))
    raise_together(problems[:MAX_REPORTED])


def _in_threads(
    work: Callable[[list[Sample]], list[Entry | str]], samples: Iterable[Sample]
) -> Iterator[list[Entry | str]]:
    """Like Executor.map over batches, but reads ahead only a little, so that memory stays flat."""
    threads = min(usable_cores(), MAX_THREADS)
    remaining = iter(samples)
    pending: deque[Future[list[Entry | str]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        while batch := list(islice(remaining, BATCH)):
            pending.append(pool.submit(work, batch))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
