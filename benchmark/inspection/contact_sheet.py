"""A picture of each class's images, as the network gets them."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from clbench.files import atomic_path
from clbench.learning.randomness import random_at
from clbench.learning.transforms import Transform
from clbench.runner.setup import Setup

MAX_CLASSES = 100
EXAMPLES = 4
TILE, GAP, CAPTION = 112, 4, 18


def write_contact_sheet(setups: Sequence[Setup], path: Path) -> None:
    """A row for each class: training images under the test transform, then the same ones augmented."""
    rows = [row for setup in setups for row in islice(_rows(setup), MAX_CLASSES)]
    step = TILE + GAP
    sheet = Image.new("RGB", (2 * EXAMPLES * step + 2 * GAP, CAPTION + len(rows) * (step + CAPTION)), "white")
    draw, lefts = ImageDraw.Draw(sheet), (GAP, EXAMPLES * step + 2 * GAP)
    for left, title in zip(lefts, ("As in testing", "As in training"), strict=True):
        draw.text((left, GAP), title, "black")
    for number, (caption, halves) in enumerate(rows):
        top = CAPTION + number * (step + CAPTION)
        draw.text((GAP, top + GAP), caption, "black")
        for left, images in zip(lefts, halves, strict=True):
            for column, pixels in enumerate(images):
                tile = Image.fromarray(pixels).resize((TILE, TILE), Image.Resampling.BOX)
                sheet.paste(tile, (left + column * step, top + CAPTION))
    with atomic_path(path) as temporary:
        sheet.save(temporary, "PNG")


def _rows(setup: Setup) -> Iterator[tuple[str, list[np.ndarray]]]:
    # With these statistics, the transform's output runs from 0 to 1.
    pipeline = setup.pipeline.model_copy(update={"mean": (0.0,) * 3, "std": (1.0,) * 3})
    transform = Transform(pipeline, torch.device("cpu"))
    for members in setup.images[0].by_class():
        label, pixels = int(members.labels[0]), members.read(range(min(EXAMPLES, len(members))))
        halves = transform.plain(pixels), transform.augmented(pixels, random_at("contact sheet", label))
        yield (
            f"{setup.dataset.name}, label {label}: {setup.dataset.label_names[label]}",
            list(map(_bytes, halves)),
        )


def _bytes(images: Tensor) -> np.ndarray:
    return images.mul(255).round().byte().permute(0, 2, 3, 1).numpy()
