"""From the bytes of an image file to RGB pixels, the same way for every source."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from clbench.data.images import Pixels
from clbench.errors import InputError

MAX_PIXELS = 80_000_000
MAX_ASPECT = 4
# Named, because Pillow would hand some other formats (EPS) to an external interpreter.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "HEIF")


def open_image(encoded: bytes | Path, name: str) -> Image.Image:
    """Read only the header, which is enough to refuse what is no image or too large."""
    with _blame(name):
        image = Image.open(encoded if isinstance(encoded, Path) else io.BytesIO(encoded), formats=_formats())
    if image.width * image.height > MAX_PIXELS:
        raise _too_large(name)
    return image


def decode(encoded: bytes, name: str, whites: Mapping[str, float] | None = None) -> Pixels:
    """Upright 8-bit RGB. The format is told by content, and transparent parts become white."""
    image = open_image(encoded, name)
    with _blame(name):
        image.load()
        return as_pixels(image, whites or {})


def is_clipped(image: Image.Image, whites: Mapping[str, float]) -> bool:
    values, (black, white) = deep_values(image), value_range(image.mode[0], whites)
    return values is not None and bool(values.min() < black or values.max() > white)


def value_range(kind: str, whites: Mapping[str, float]) -> tuple[float, float]:
    """The values that become black and white."""
    return whites.get(f"black {kind}", 0), whites.get(kind, 1 if kind == "F" else 65_535)


def as_pixels(image: Image.Image, whites: Mapping[str, float]) -> Pixels:
    return np.array(_as_rgb(_upright(image), whites))


def shrink(pixels: Pixels, max_side: int) -> Pixels:
    """Limit the shorter side to `max_side` and the longer to four times that. Never enlarges."""
    height, width = pixels.shape[:2]
    scale = min(max_side / min(height, width), MAX_ASPECT * max_side / max(height, width))
    if scale >= 1:
        return pixels
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    return np.array(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC))


def deep_values(image: Image.Image) -> np.ndarray | None:
    """The pixels of a grey image with more than 8 bits."""
    return np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0) if image.mode[0] in "IF" else None


@cache
def _formats() -> list[str]:
    Image.init()
    with suppress(ImportError):
        from pillow_heif import register_heif_opener

        register_heif_opener()
    return [kind for kind in FORMATS if kind in Image.OPEN]


def _upright(image: Image.Image) -> Image.Image:
    with suppress(Exception):  # Damaged metadata is common, and no reason to refuse sound pixels.
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _as_rgb(image: Image.Image, whites: Mapping[str, float]) -> Image.Image:
    # Pillow clips deep images to 255 where they need scaling.
    if (values := deep_values(image)) is not None:
        black, white = value_range(image.mode[0], whites)
        image = Image.fromarray(
            np.round((values - black) * (255 / (white - black))).clip(0, 255).astype(np.uint8)
        )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _blame(name: str) -> Iterator[None]:
    try:
        yield
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_large(name) from None
    except MemoryError:
        raise
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        unknown = isinstance(error, Image.UnidentifiedImageError)
        cause = f"it is damaged, or none of {', '.join(_formats())}" if unknown else str(error)
        if name.lower().endswith((".heic", ".heif")) and "HEIF" not in _formats():
            raise InputError("HEIC photos need one more package: pip install pillow-heif") from None
        raise InputError(f"Cannot read the image {name}: {cause}. Convert, replace or remove it.") from None


def _too_large(name: str) -> InputError:
    return InputError(f"The image {name} has over {MAX_PIXELS:,} pixels, the limit. Shrink or remove it.")
