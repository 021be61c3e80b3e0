"""The strongly augmented views of self-supervised learning, at BYOL's strengths (Grill et al., 2020)."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from clbench.data.images import Pixels
from clbench.errors import RunError
from clbench.learning import colour
from clbench.learning.device_images import DeviceImages
from clbench.learning.feeding import to_device
from clbench.learning.transforms import DRAWS_PER_IMAGE, Transform, resample, resized_crop

BRIGHTNESS, CONTRAST, SATURATION, HUE = 0.4, 0.4, 0.2, 0.1
BLUR_SIGMAS = (0.1, 2.0)
MIN_FOREGROUND = 0.05
_OWN_DRAWS = 11
DRAWS_PER_VIEW = _OWN_DRAWS + DRAWS_PER_IMAGE


@dataclass(frozen=True)
class View:
    """A random crop, flipped if the benchmark flips. From `jitter` to `masking`, values are probabilities."""

    size: float = 1.0
    """As a share of the input's side."""
    area: tuple[float, float] = (0.08, 1.0)
    jitter: float = 0.8
    grey: float = 0.2
    blur: float = 0.0
    solarise: float = 0.0
    masking: float = 0.0
    masks: Path | None = None
    """A folder with DIGEST.png for each image, light where the foreground is."""


def draw_view(
    view: View,
    pixels: Sequence[Pixels],
    digests: Sequence[bytes],
    draws: np.ndarray,
    transform: Transform,
    on_device: DeviceImages | None = None,
) -> Tensor:
    """Image i uses row i of `draws`, of DRAWS_PER_VIEW uniform numbers."""
    size, device = max(4, round(view.size * transform.pipeline.size)), transform.device
    crops, own = draws[:, _OWN_DRAWS:], draws[:, :_OWN_DRAWS].T
    masking, shade, jitter, grey, blur, solarise, *strengths = own
    pixels, spans = list(pixels), []
    for row, (flip, _, *crop_draws) in enumerate(crops.tolist()):
        if view.masks and masking[row] < view.masking:
            pixels[row] = _without_background(
                pixels[row], view.masks / f"{digests[row].hex()}.png", shade[row]
            )
        height, width, _ = pixels[row].shape
        rows, columns = resized_crop(height, width, size, view.area, crop_draws)
        spans.append((rows, columns._replace(flip=transform.pipeline.flip and flip < 0.5)))
    images = resample(pixels, spans, size, device, None if view.masks else on_device).contiguous().div_(255)
    signed = to_device((2 * np.stack(strengths) - 1).astype(np.float32), device)

    def chosen(draw: np.ndarray, probability: float) -> Tensor:
        return to_device(np.flatnonzero(draw < probability), device)

    if len(which := chosen(jitter, view.jitter)):
        part = colour.add_brightness(images[which], BRIGHTNESS * signed[0, which])
        part = colour.scale_contrast(part, 1 + CONTRAST * signed[1, which])
        part = colour.scale_saturation(part, 1 + SATURATION * signed[2, which])
        images[which] = colour.turn_hue(part, HUE * signed[3, which])
    if len(which := chosen(grey, view.grey)):
        images[which] = colour.greyscale(images[which])
    if len(which := chosen(blur, view.blur)):
        narrowest, widest = BLUR_SIGMAS
        sigmas = narrowest + (widest - narrowest) * (signed[4, which] + 1) / 2
        images[which] = colour.blur(images[which], sigmas, max(1, size // 20))
    if len(which := chosen(solarise, view.solarise)):
        images[which] = colour.solarise(images[which])
    return transform.normalised(images.mul_(255))


def _without_background(image: Pixels, mask_file: Path, shade: float) -> Pixels:
    try:
        with Image.open(mask_file) as mask:
            foreground = np.asarray(mask.convert("L").resize((image.shape[1], image.shape[0]))) >= 128
    except OSError as error:
        raise RunError(
            f"Cannot read the saliency mask {mask_file} ({error.strerror or error}). Every training image "
            "needs one, named by its digest: see docs/objectives.md."
        ) from None
    if foreground.mean() < MIN_FOREGROUND:
        return image
    return np.where(foreground[..., None], image, np.uint8(255 * shade))
