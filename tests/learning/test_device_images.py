"""Crops that a device cuts for itself, against those that the host cuts."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from clbench.data.images import ImageSet
from clbench.learning import feeding as device_images
from clbench.learning import transforms
from clbench.learning.feeding import ResidentImages, pictures_of, room_for_images
from clbench.learning.transforms import Transform
from clbench.learning.views import DRAWS_PER_VIEW, View, draw_view
from clbench.protocol.benchmark import Pipeline
from support.runs import batch_of, open_task
from support.stand_in_device import DEVICE, StandInDevice

GIB = 2**30
sides = st.integers(5, 60)


def photos(shapes):
    random = np.random.default_rng(0)
    pixels = [random.integers(256, size=(*shape, 3), dtype=np.uint8) for shape in shapes]
    store = SimpleNamespace(is_streamed=False, read=lambda rows: [pixels[row] for row in rows])
    digests = random.integers(256, size=(len(shapes), 32), dtype=np.uint8)
    return ImageSet(store, np.arange(len(shapes)), np.zeros(len(shapes), dtype=np.int64), digests)


def all_transforms(images, device, augmentation):
    pipeline = Pipeline(image_size=14, mean=(0, 0, 0), std=(1, 1, 1), augmentation=augmentation)
    pictures = pictures_of(images, np.arange(len(images))[::-1])
    transform, there = Transform(pipeline, device), ResidentImages(images, device).find(pictures)
    pixels, digests = zip(*pictures, strict=True)
    draws = np.random.default_rng(2).random((len(pixels), DRAWS_PER_VIEW))
    outputs = (
        transform.plain(pixels, there),
        transform.augmented(pixels, np.random.default_rng(1), on_device=there),
        draw_view(View(jitter=0), pixels, digests, draws, transform, there),
    )
    return torch.cat(outputs).cpu()


@pytest.mark.parametrize("device", [DEVICE, pytest.param(torch.device("cuda", 0), marks=pytest.mark.cuda)])
@given(
    shapes=st.lists(st.tuples(sides, sides), min_size=1, max_size=5),
    augmentation=st.sampled_from(["resized-crop", "resize-then-crop"]),
    room=st.sampled_from([0, GIB]),
    padded=st.sampled_from([500, GIB]),
)
def test_a_device_cuts_the_hosts_crops(device, shapes, augmentation, room, padded):
    on_host = all_transforms(photos(shapes), torch.device("cpu"), augmentation)
    with (
        patch.object(device_images, "room_for_images", lambda _: room),
        patch.object(device_images, "IMAGES_PER_UPLOAD", 2),
        patch.object(transforms, "MAX_PADDED_PIXELS", padded),
        StandInDevice() if device == DEVICE else nullcontext(),
    ):
        on_device = all_transforms(photos(shapes), device, augmentation)
    torch.testing.assert_close(on_device, on_host, atol=1e-4, rtol=0)


def test_a_set_that_fits_is_copied_once_for_training_replay_and_evaluation(lab, monkeypatch):
    upload, copied = device_images.uploaded, []
    for module in (device_images, transforms):
        monkeypatch.setattr(
            module, "uploaded", lambda pixels, to: copied.append(len(pixels)) or upload(pixels, to)
        )
    monkeypatch.setattr("clbench.runner.plan.choose_device", lambda _: DEVICE)
    with StandInDevice():
        assert not lab.run("derpp+align").failed
    # The last are for the check of batch independence.
    assert copied == [60, 30, 16]


def test_the_views_of_a_set_that_does_not_fit_share_one_copy(lab, monkeypatch):
    monkeypatch.setattr(device_images, "room_for_images", lambda _: 0)
    expected = batch_of(open_task(lab.start("finetune"), 0)).view(View(), "a")
    monkeypatch.setattr("clbench.runner.plan.choose_device", lambda _: DEVICE)
    with StandInDevice():
        batch = batch_of(open_task(lab.start("finetune"), 0))
        batch.view(View(), "b")
        for module in ("batch", "transforms"):
            monkeypatch.delattr(f"clbench.learning.{module}.uploaded")
        found = batch.view(View(), "a").cpu()
    torch.testing.assert_close(found, expected)


def test_pictures_that_are_not_in_the_set_are_not_found():
    images = photos([(6, 9), (9, 6), (7, 7)])
    with StandInDevice():
        resident = ResidentImages(images.select(np.arange(2)), DEVICE)
        known, other = (resident.find(pictures_of(images, np.array(at))) for at in ([1, 0], [2, 0]))
    assert (known.starts.tolist(), other) == ([162, 0], None)


@pytest.mark.parametrize(("total", "free", "room"), [(80, 79, 20), (24, 23, 6), (24, 19, 3), (16, 15, 0.25)])
def test_images_leave_room_for_training(monkeypatch, total, free, room):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free * GIB, total * GIB))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 0)
    assert room_for_images(torch.device("cuda")) == room * GIB
