"""Grey images with more than 8 bits. Sensors often fill only 10, 12 or 14 bits of a 16-bit file."""

import struct
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from clbench.data.conversion import converted
from clbench.data.decode import deep_values, open_image
from clbench.data.packs import Entry, cached_pack, pack_path
from clbench.data.splits import Sample, Split

Whites = Mapping[str, float]
"""The value that becomes white, in images of whole (I) and of floating-point (F) numbers."""

_FACTS = np.dtype([("kind", "S1"), ("lowest", "<f8"), ("highest", "<f8"), ("frames", "<i4")])
_FULL_SCALES = [2**bits - 1 for bits in (8, 10, 12, 14, 16)]


def survey(split: Split) -> NDArray[np.void]:
    """For each file, the `_FACTS` that its 8-bit pixels no longer show. Only deep images are decoded."""
    path = pack_path([split.identity, "survey"], split.stamp()).with_suffix(".survey")
    pack = cached_pack(path, lambda: converted(split, _facts, "Inspecting the files"))
    return np.frombuffer(b"".join(pack.content(row).data for row in range(len(pack.table))), _FACTS)


def white_levels(facts: NDArray[np.void]) -> Whites:
    """One level for the whole set, since brightness can be what tells classes apart."""
    peaks = {kind: facts["highest"][facts["kind"] == kind.encode()] for kind in "IF"}
    return {kind: _full_scale(kind, float(found.max())) for kind, found in peaks.items() if len(found)}


def _full_scale(kind: str, peak: float) -> float:
    scales = [1, *_FULL_SCALES] if kind == "F" else _FULL_SCALES
    return next((scale for scale in scales if peak <= scale), peak)


def _facts(sample: Sample) -> Entry:
    assert isinstance(sample.image, Path)
    facts = (b"", 0.0, 0.0, 1)
    # Decoding names every bad file, with its cause.
    with suppress(Exception), open_image(sample.image, sample.name) as image:
        # A camera's JPEG may hold previews, which Pillow counts as frames.
        frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        facts = (b"", 0.0, 0.0, frames)
        if (values := deep_values(image)) is not None:
            facts = (image.mode[0].encode(), float(values.min()), float(values.max()), frames)
    return Entry(struct.pack("<1sddi", *facts), sample.label, b"")
