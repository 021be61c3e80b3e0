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
"""The value that becomes white, in images of whole (I) and of floating-point (F) numbers.

Under "black I" or "black F" stands the value that becomes black, if that is not 0.
"""

_FACTS = np.dtype(
    [
        ("kind", "S1"),
        ("lowest", "<f8"),
        ("highest", "<f8"),
        ("dark", "<f8"),
        ("bright", "<f8"),
        ("frames", "<i4"),
    ]
)
_FULL_SCALES = [2**bits - 1 for bits in (8, 10, 12, 14, 16)]
# Resampling and filters leave floating-point values a little outside their range.
OVERSHOOT = 0.25
# Images that use less of their range than this would come out almost black.
LEAST_USED_SHARE = 1 / 8


def survey(split: Split) -> NDArray[np.void]:
    """For each file, the `_FACTS` that its 8-bit pixels no longer show. Only deep images are decoded."""
    path = pack_path([split.identity, "survey", _FACTS.names], split.stamp()).with_suffix(".survey")
    pack = cached_pack(path, lambda: converted(split, _facts, "Inspecting the files"))
    return np.frombuffer(b"".join(pack.content(row).data for row in range(len(pack.table))), _FACTS)


def white_levels(facts: NDArray[np.void]) -> Whites:
    """One level for the whole set, since brightness can be what tells classes apart."""
    levels = {}
    for kind in "IF":
        if len(found := facts[facts["kind"] == kind.encode()]):
            dark, bright = float(found["dark"].min()), float(found["bright"].max())
            levels[kind] = _full_scale(kind, bright)
            # Signed data, such as a CT scan or a standardised image.
            if -dark > OVERSHOOT * max(bright, 0):
                levels |= {f"black {kind}": dark, kind: max(bright, dark / 2)}
    return levels


def _full_scale(kind: str, peak: float) -> float:
    if kind == "I":
        return next((scale for scale in _FULL_SCALES if peak <= scale), peak)
    scale = next((scale for scale in (1, *_FULL_SCALES) if peak <= scale * (1 + OVERSHOOT)), peak)
    return peak if 0 < peak < LEAST_USED_SHARE * scale else scale


def _without_lone_pixels(values: np.ndarray) -> tuple[float, float]:
    """The darkest and the brightest level that two neighbours reach. A sensor's faulty pixel sets neither."""
    left, right = (values[:, :-1], values[:, 1:]) if values.shape[1] > 1 else (values, values)
    return float(np.maximum(left, right).min()), float(np.minimum(left, right).max())


def _facts(sample: Sample) -> Entry:
    assert isinstance(sample.image, Path)
    facts = (b"", 0.0, 0.0, 0.0, 0.0, 1)
    # Decoding names every bad file, with its cause.
    with suppress(Exception), open_image(sample.image, sample.name) as image:
        # A camera's JPEG may hold previews, which Pillow counts as frames.
        frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        facts = (b"", 0.0, 0.0, 0.0, 0.0, frames)
        if (values := deep_values(image)) is not None:
            extremes = float(values.min()), float(values.max())
            facts = (image.mode[0].encode(), *extremes, *_without_lone_pixels(values), frames)
    return Entry(struct.pack("<1sddddi", *facts), sample.label, b"")
