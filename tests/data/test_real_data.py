"""Checks on real images, against figures that other code produced."""

import hashlib
import subprocess
import sys

import numpy as np
from PIL import Image

from clbench.data.catalog import KNOWN_IMAGES
from clbench.data.images import decode
from clbench.data.locate import locate_dataset

LITE_DIGESTS = {
    ("train", 50): "c4fb27e9d79782d3784d5431babd6ff6d7605fade7b2762e4d3619a58e6cbff1",
    ("test", 20): "8503b6036567cacbe57b5698a71d82d307d0627650462d6976f7e41790053b07",
}
WARM_START = """
import pathlib, sys
from clbench.data.locate import locate_dataset
locate_dataset("cifar100", pathlib.Path(sys.argv[1]), download=False).load("train", 86)
print({"torch", "datasets", "scipy"} & set(sys.modules))
"""


def test_cifar100_gives_the_lite_subset_and_restarts_without_heavy_imports(real_data):
    dataset = locate_dataset("cifar100", real_data, download=False)
    assert dataset.deviations() == ()
    for (split, count), digest in LITE_DIGESTS.items():
        subset = dataset.load(split, 86).first_per_class(count)
        assert hashlib.sha256(np.stack(subset.read(range(len(subset))))).hexdigest() == digest
    assert (
        subprocess.check_output([sys.executable, "-c", WARM_START, real_data], text=True).strip() == "set()"
    )


def test_cifar100_has_its_known_fingerprint_and_another_would_warn(real_data, caplog, monkeypatch):
    dataset = locate_dataset("cifar100", real_data, download=False)
    dataset.load("test", 86)
    assert "not those" not in caplog.text
    monkeypatch.setitem(KNOWN_IMAGES, ("cifar100", "test", 10_000), "0" * 64)
    dataset.load("test", 86)
    assert "not those" in caplog.text


def test_imagenet_photos_decode_as_pillow_alone_would(real_data):
    photos = sorted((real_data / "photos").glob("*.JPEG"))
    assert photos
    for photo in photos:
        with Image.open(photo) as image:
            assert np.array_equal(decode(photo.read_bytes(), photo.name), image.convert("RGB"))
