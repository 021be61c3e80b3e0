"""A picture of each class's images, as the network gets them."""

import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby, islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from clbench.files import atomic_path
from clbench.learning.randomness import random_at
from clbench.learning.transforms import Transform
from clbench.runner.setup import Setup

MAX_CLASSES = 100
EXAMPLES = 4
TILE, GAP, CAPTION = 112, 4, 18
FONT_SIZE = 11


def write_contact_sheet(setups: Sequence[Setup], path: Path) -> None:
    """A row for each class: training images under the test transform, then the same ones augmented."""
    rows = [row for setup in setups for row in islice(_rows(setup), MAX_CLASSES)]
    step = TILE + GAP
    sheet = Image.new("RGB", (2 * EXAMPLES * step + 2 * GAP, CAPTION + len(rows) * (step + CAPTION)), "white")
    draw, lefts = ImageDraw.Draw(sheet), (GAP, EXAMPLES * step + 2 * GAP)
    for left, title in zip(lefts, ("As in testing", "As in training"), strict=True):
        _write(draw, left, GAP, title)
    for number, (caption, halves) in enumerate(rows):
        top = CAPTION + number * (step + CAPTION)
        _write(draw, GAP, top + GAP, caption)
        for left, images in zip(lefts, halves, strict=True):
            for column, pixels in enumerate(images):
                tile = Image.fromarray(pixels).resize((TILE, TILE), Image.Resampling.BOX)
                sheet.paste(tile, (left + column * step, top + CAPTION))
    with atomic_path(path) as temporary:
        sheet.save(temporary, "PNG")


def _write(draw: ImageDraw.ImageDraw, left: float, top: int, text: str) -> None:
    """Pillow knows no fallback fonts. A character that no font has is spelt as its code, such as \\u732b."""
    legible = ""
    for character in unicodedata.normalize("NFC", text):  # macOS stores an accent apart from its letter
        legible += character if _font_with(character) else character.encode("unicode_escape").decode()
    for font, characters in groupby(legible, _font_with):
        part = "".join(characters)
        draw.text((left, top + FONT_SIZE - 1), part, "black", font, anchor="ls")
        left += draw.textlength(part, font)


@cache
def _font_with(character: str) -> ImageFont.FreeTypeFont | None:
    from matplotlib.ft2font import FT2Font

    for path in _font_files():
        with suppress(OSError, RuntimeError):  # a broken font, or one of pictures in a fixed size
            if FT2Font(path).get_char_index(ord(character)):
                return _font(path)
    return None


@cache
def _font(path: str) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, FONT_SIZE)


@cache
def _font_files() -> list[str]:
    """DejaVu Sans, which comes with matplotlib, and then this machine's fonts."""
    from matplotlib import font_manager, get_data_path

    # macOS has a font of this name, with a box for every character.
    installed = [path for path in font_manager.findSystemFonts() if "LastResort" not in path]
    return [str(Path(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")), *sorted(installed)]


def _rows(setup: Setup) -> Iterator[tuple[str, list[np.ndarray]]]:
    # With these statistics, the transform's output runs from 0 to 1.
    pipeline = setup.framed_pipeline.model_copy(update={"mean": (0.0,) * 3, "std": (1.0,) * 3})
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
