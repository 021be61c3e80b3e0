import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from clbench.data.images import decode, shrink
from clbench.errors import InputError
from support.data_images import encode, generate

NOISE = generate(1, 1, seed=0, size=32)[0].pixels


def palette_image():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return image


@pytest.mark.parametrize(
    ("encoded", "colour"),
    [
        (encode(Image.new("L", (4, 4), 90), "JPEG"), (90, 90, 90)),
        (encode(Image.new("1", (4, 4), 1)), (255, 255, 255)),
        (encode(Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (encode(Image.new("RGBA", (4, 4), (1, 2, 3, 255))), (1, 2, 3)),
        (encode(Image.new("RGBA", (4, 4), (0, 0, 0, 0))), (255, 255, 255)),
        (encode(Image.new("LA", (4, 4), (0, 51))), (204, 204, 204)),
        (encode(palette_image(), "GIF"), (10, 200, 30)),
        (encode(palette_image(), transparency=1), (255, 255, 255)),
        (encode(np.full((4, 4), 100 * 257, np.uint16)), (100, 100, 100)),
        (encode(np.full((4, 4), 100 * 257, ">u2"), "TIFF"), (100, 100, 100)),
        (encode(np.full((4, 4), 0.2, np.float32), "TIFF"), (51, 51, 51)),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_every_mode_becomes_rgb(encoded, colour):
    pixels = decode(encoded, "image")
    assert pixels.dtype == np.uint8
    assert pixels.tolist() == [[list(colour)] * 4] * 4


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(decode(encode(NOISE[:8], exif=exif), "image"), np.rot90(NOISE[:8], -1))


def test_damaged_exif_is_ignored():
    assert np.array_equal(decode(encode(NOISE, exif=b"Exif\0\0nonsense"), "image"), NOISE)


@pytest.mark.parametrize(
    "encoded",
    [b"", b"<html>", encode(NOISE)[:200], encode(NOISE, "JPEG")[:-60], encode(NOISE, "EPS")],
    ids=["empty", "text", "cut PNG", "cut JPEG", "PostScript"],
)
def test_what_cannot_be_decoded_is_named(encoded):
    with pytest.raises(InputError, match=r"Cannot read the image cat\.jpg"):
        decode(encoded, "cat.jpg")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])
def test_a_huge_image_is_refused_by_its_header(side):
    small = encode(NOISE)
    header = b"IHDR" + struct.pack(">II", side, side) + small[24:29]
    with pytest.raises(InputError, match=r"huge\.png has over 80,000,000 pixels"):
        decode(small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:], "huge.png")


@pytest.mark.parametrize(
    ("before", "after"),
    [((40, 60), (20, 30)), ((20, 70), (20, 70)), ((10, 160), (5, 80)), ((999, 1), (80, 1))],
)
def test_shrinking_keeps_the_aspect(before, after):
    assert shrink(np.zeros((*before, 3), np.uint8), 20).shape == (*after, 3)


@given(st.sampled_from(["PNG", "JPEG", "WEBP", "BMP"]), st.integers(0, 300), st.binary(max_size=8))
@pytest.mark.filterwarnings("ignore")
def test_damage_gives_pixels_or_an_input_error(image_format, position, noise):
    sound = encode(NOISE, image_format)
    try:
        outcome = decode(sound[:position] + noise + sound[position + 4 :], "image").shape[2]
    except InputError:
        outcome = "refused"
    assert outcome in (3, "refused")
