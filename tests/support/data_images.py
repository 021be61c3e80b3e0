"""Generated images whose labels a test can check without the code under test."""

import io
from typing import NamedTuple

import numpy as np
from PIL import Image


class Picture(NamedTuple):
    label: int
    number: int
    pixels: np.ndarray
    encoded: bytes
    """Lossless, whatever suffix a layout gives the file."""


def encode(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, image_format, **options)
    return buffer.getvalue()


def generate(classes, per_class, seed, size=8):
    """Noise around a colour for each class, in shuffled order."""
    random = np.random.default_rng(seed)
    colours = np.random.default_rng(99).integers(0, 216, (classes, 3))
    pictures = []
    for number, label in enumerate(random.permutation(np.repeat(np.arange(classes), per_class))):
        pixels = (colours[label] + random.integers(0, 40, (size, size, 3))).astype(np.uint8)
        pictures.append(Picture(int(label), seed * 100_000 + number, pixels, encode(pixels)))
    return pictures


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def put_lines(path, lines):
    return put(path, "".join(f"{line}\n" for line in lines))


def write_tree(folder, pictures, names, file_name="{}.png"):
    for picture in pictures:
        put(folder / names[picture.label] / file_name.format(picture.number), picture.encoded)


def labelled(pictures):
    """Comparable with `loaded`."""
    return sorted((picture.label, picture.pixels.tobytes()) for picture in pictures)


def loaded(images):
    pixels = images.read(range(len(images)))
    return sorted(zip(images.labels.tolist(), (image.tobytes() for image in pixels), strict=True))
