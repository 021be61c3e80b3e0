"""Small pictures of test images that a run got wrong. They stay in its folder, and enter no submission."""

import io
from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from pydantic import Field, TypeAdapter, ValidationError

from clbench.files import write_text
from clbench.results.schema import Record
from clbench.results.store import MISTAKES_FILE

MAX_EXAMPLES = 24
THUMBNAIL_SIDE = 128


class Mistake(Record):
    label: int
    predicted: int
    file: str
    jpeg: str = Field(pattern=r"^[A-Za-z0-9+/=]*$")
    """In Base64."""


_MISTAKES = TypeAdapter(list[Mistake])


def thumbnail(pixels: np.ndarray) -> str:
    image, content = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    image.save(content, "JPEG", quality=85)
    return b64encode(content.getvalue()).decode()


def write_mistakes(run: Path, mistakes: Sequence[Mistake]) -> None:
    write_text(run / MISTAKES_FILE, _MISTAKES.dump_json(list(mistakes)).decode(), durable=False)


def read_mistakes(run: Path) -> list[Mistake]:
    """None for a run from an older release, or whose file is damaged."""
    try:
        return _MISTAKES.validate_json((run / MISTAKES_FILE).read_bytes())
    except (OSError, ValidationError):
        return []
