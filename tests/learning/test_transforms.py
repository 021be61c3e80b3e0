import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import InterpolationMode, RandomResizedCrop
from torchvision.transforms.v2 import functional as tv

from clbench.learning.transforms import Span, Transform, resample
from clbench.protocol.benchmark import Pipeline

CPU = torch.device("cpu")
BICUBIC = {"interpolation": InterpolationMode.BICUBIC, "antialias": True}
sides = st.integers(5, 70)


def noise(height, width):
    return np.random.default_rng(height * 100 + width).integers(0, 256, (height, width, 3), dtype=np.uint8)


def as_tensor(image):
    return torch.from_numpy(image).permute(2, 0, 1).float()


def transform(**values):
    return Transform(Pipeline(**{"image_size": 14, "mean": (0, 0, 0), "std": (1, 1, 1)} | values), CPU)


@given(st.lists(st.tuples(sides, sides), min_size=1, max_size=4))
def test_the_test_transform_is_torchvisions_on_a_batch_of_mixed_sizes(shapes):
    mean, std = (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)
    images = [noise(*shape) for shape in shapes]
    for ours, image in zip(transform(mean=mean, std=std).plain(images), images, strict=True):
        cropped = tv.center_crop(tv.resize(as_tensor(image), [16], **BICUBIC), [14]).clamp(0, 255)
        torch.testing.assert_close(ours, tv.normalize(cropped / 255, mean, std), atol=1e-3, rtol=0)


@given(sides, sides, st.integers(0, 9), st.integers(0, 9), st.booleans())
def test_a_crop_and_flip_are_torchvisions(height, width, top, left, flip):
    image = noise(80, 80)
    (ours,) = resample([image], [(Span(top, height, 24), Span(left, width, 24, flip=flip))], 24, CPU)
    theirs = tv.resized_crop(as_tensor(image), top, left, height, width, [24, 24], **BICUBIC).clamp(0, 255)
    torch.testing.assert_close(ours, theirs.flip(2) if flip else theirs, atol=0.05, rtol=0)


@pytest.mark.parametrize("shape", [(32, 32), (20, 90)])
def test_random_crops_are_distributed_as_torchvisions(shape):
    torch.manual_seed(0)
    theirs = [
        RandomResizedCrop.get_params(torch.empty(3, *shape), (0.5, 1), (3 / 4, 4 / 3)) for _ in range(1500)
    ]
    crop = transform(min_crop_area=0.5)._random_crop
    spans = [crop(*shape, draws) for draws in np.random.default_rng(0).random((1500, 22)).tolist()]
    ours = [(rows.start, columns.start, rows.length, columns.length) for rows, columns in spans]
    np.testing.assert_allclose(np.mean(ours, axis=0), np.mean(theirs, axis=0), atol=0.6)
    np.testing.assert_allclose(np.std(ours, axis=0), np.std(theirs, axis=0), atol=0.6)


def test_resize_then_crop_is_a_window_of_the_squashed_image():
    image = noise(30, 50)
    augment = transform(augmentation="resize-then-crop", train_crop=0.7, flip=False).augmented
    (ours,) = augment([image], np.random.default_rng(1))
    squashed = tv.resize(as_tensor(image), [20, 20], **BICUBIC).clamp(0, 255) / 255
    windows = [squashed[:, y : y + 14, x : x + 14] for y in range(7) for x in range(7)]
    assert sum(torch.allclose(ours, window, atol=1e-3) for window in windows) == 1


def test_brightness_scales_within_its_range():
    grey = [np.full((8, 8, 3), 100, dtype=np.uint8)] * 200
    factors = transform(brightness=0.25).augmented(grey, np.random.default_rng(0)).mean((1, 2, 3)) * 2.55
    assert (float(factors.min()), float(factors.max())) == pytest.approx((0.75, 1.25), abs=0.02)


def test_an_images_augmentation_depends_on_its_position_and_not_on_the_others():
    images = [noise(20, 20), noise(30, 9), noise(11, 40)]
    whole, start = (transform().augmented(part, np.random.default_rng(3)) for part in (images, images[:2]))
    torch.testing.assert_close(whole[:2], start)


def test_a_batch_too_large_to_pad_at_once_gives_the_same_images(monkeypatch):
    images = [noise(10, 60), noise(60, 10), noise(20, 20)]
    whole = transform().plain(images)
    monkeypatch.setattr("clbench.learning.transforms.MAX_PADDED_PIXELS", 100)
    torch.testing.assert_close(transform().plain(images), whole)
