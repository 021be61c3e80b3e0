"""Warnings about a user's own images, from their pixels."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from clbench.data.classes import some_of
from clbench.data.dataset import Dataset, SplitName
from clbench.data.decode import value_range
from clbench.data.depth import survey
from clbench.data.images import ImageSet

SAMPLED_IMAGES = 32
ALMOST_BLACK = 32

log = logging.getLogger(__name__)


def warn_of_contents(dataset: Dataset, loaded: Mapping[SplitName, ImageSet]) -> None:
    train = loaded["train"]
    for sentence in (*_in_two_classes(dataset, loaded), *_lost_in_decoding(dataset, loaded)):
        log.warning("%s", sentence)
    sample = train.read(np.unique(np.linspace(0, len(train) - 1, SAMPLED_IMAGES).astype(np.int64)))
    if np.median([image.max() for image in sample]) < ALMOST_BLACK:
        log.warning(
            "Most images are almost black as 8-bit RGB. If they use a small part of their range, rescale "
            "them. `clbench data check --sheet FILE.png` shows what the network sees."
        )


def _in_two_classes(dataset: Dataset, loaded: Mapping[SplitName, ImageSet]) -> Iterator[str]:
    first: dict[bytes, tuple[str, int]] = {}
    pairs = {}
    for split, images in loaded.items():
        files = dataset.files(split)
        for digest, row in zip(map(bytes, images.digests), images.rows.tolist(), strict=True):
            if (first.setdefault(digest, files[row])[1] - files[row][1]) % len(dataset.class_names):
                pairs[digest] = first[digest], files[row]
    if pairs:
        classes = Counter(dataset.classes_of([label for pair in pairs.values() for _, label in pair]))
        (one, _), (other, _) = next(iter(pairs.values()))
        yield (
            f"Images that are in more than one class ({len(pairs):,}) cannot be learnt. They are in "
            f"{some_of([name for name, _ in classes.most_common()])}; for example, {one} is the same as "
            f"{other}. Keep each in one class."
        )


def _lost_in_decoding(dataset: Dataset, loaded: Mapping[SplitName, ImageSet]) -> Iterator[str]:
    splits = [split for split in dataset.splits if split in loaded]
    facts = np.concatenate([survey(dataset.splits[split]) for split in splits])
    paths = [path for split in splits for path, _ in dataset.files(split)]
    clipped = np.zeros(len(facts), dtype=bool)
    for kind in "IF":
        if (of_kind := facts["kind"] == kind.encode()).any():
            black, white = value_range(kind, dataset.whites)
            clipped |= of_kind & ((facts["lowest"] < black) | (facts["highest"] > white))
            log.info(
                "%s grey images have more than 8 bits. The value %g becomes white.", of_kind.sum(), white
            )
    losses = {
        "Values beyond black or white are clipped in": clipped,
        "Only the first page or frame is used of": facts["frames"] > 1,
    }
    for loss, affected in losses.items():
        if names := [Path(paths[at]).name for at in np.flatnonzero(affected)]:
            yield f"{loss} {len(names):,} of the images: {some_of(names)}."
