"""Turn a split into an ImageSet: decoded once into the cache, or indexed once and decoded when read."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np

from clbench.cores import usable_cores
from clbench.data.conversion import converted
from clbench.data.decode import decode, open_image, shrink
from clbench.data.depth import Whites
from clbench.data.images import ImageSet, Pixels, PixelStore
from clbench.data.packs import Entry, Pack, cached_pack, open_pack, pack_path
from clbench.data.splits import FileSplit, Sample, Split
from clbench.files import read_bytes

MAX_STREAMING_THREADS = 32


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
    whites: Whites

    def read(self, rows: Sequence[int]) -> list[Pixels]:
        # Pillow releases the interpreter's lock while it decodes and resizes.
        with ThreadPoolExecutor(max(1, min(usable_cores(), MAX_STREAMING_THREADS, len(rows)))) as pool:
            return list(pool.map(lambda row: shrink(self._decode(row), self.max_side), rows))

    def _decode(self, row: int) -> Pixels:
        content = self.pack.content(row).tobytes()
        if not self.holds_paths:
            return decode(content, f"{row} of {self.source}")
        path = Path(os.fsdecode(content))
        return decode(_encoded(path), str(path), self.whites)


def load_decoded(split: Split, max_side: int, title: str, whites: Whites) -> ImageSet:
    path = pack_path([split.identity, max_side], [split.stamp(), whites])
    convert = partial(_decoded_entry, max_side, whites)
    pack = cached_pack(path, lambda: converted(split, convert, f"Decoding {title}"))
    return _image_set(DecodedStore(pack), pack)


def load_streamed(split: Split, max_side: int, title: str, whites: Whites) -> ImageSet:
    pack = cached_pack(_index_path(split), lambda: converted(split, _index_entry, f"Indexing {title}"))
    store = StreamedStore(pack, isinstance(split, FileSplit), max_side, split.identity, whites)
    # These digests are of the files, so the scale of their pixels must enter in another way.
    scale = hashlib.sha256(repr(whites).encode()).digest() if whites not in ({}, {"I": 65_535}) else bytes(32)
    images = _image_set(store, pack)
    return replace(images, digests=images.digests ^ np.frombuffer(scale, np.uint8))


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


def _decoded_entry(max_side: int, whites: Whites, sample: Sample) -> Entry:
    image = sample.image
    pixels = image if isinstance(image, np.ndarray) else decode(_encoded(image), sample.name, whites)
    digest = hashlib.sha256(np.ascontiguousarray(pixels).data).digest()
    small = shrink(pixels, max_side)
    return Entry(small.tobytes(), sample.label, digest, small.shape[0], small.shape[1])


def _index_entry(sample: Sample) -> Entry:
    assert not isinstance(sample.image, np.ndarray), "arrays are never streamed"
    encoded = _encoded(sample.image)
    open_image(encoded, sample.name)
    content = os.fsencode(sample.image) if isinstance(sample.image, Path) else encoded
    return Entry(content, sample.label, hashlib.sha256(encoded).digest())
