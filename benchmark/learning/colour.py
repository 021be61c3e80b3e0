"""Colour changes on batches of images from 0 to 1, with one strength for each image."""

import torch
from torch import Tensor
from torch.nn import functional as F

_LUMA = (0.2989, 0.587, 0.114)


def each(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def greyscale(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return _LUMA[0] * red + _LUMA[1] * green + _LUMA[2] * blue


def add_brightness(images: Tensor, amounts: Tensor) -> Tensor:
    """Added, as in BYOL's code; torchvision multiplies."""
    return (images + each(amounts)).clamp_(0, 1)


def scale_contrast(images: Tensor, factors: Tensor) -> Tensor:
    return torch.lerp(greyscale(images).mean(dim=(2, 3), keepdim=True), images, each(factors)).clamp_(0, 1)


def scale_saturation(images: Tensor, factors: Tensor) -> Tensor:
    return torch.lerp(greyscale(images), images, each(factors)).clamp_(0, 1)


def turn_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Move round the HSV hexagon, which keeps each pixel's largest and smallest channel."""
    red, green, blue = images.split(1, dim=1)
    value = images.amax(dim=1, keepdim=True)
    chroma = value - images.amin(dim=1, keepdim=True)
    scaled_hue = torch.where(
        value == red,
        green - blue,
        torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma),
    )
    hue = scaled_hue / chroma.clamp(min=1e-8) + 6 * each(turns)
    places = (hue + torch.arange(5, 0, -2, device=images.device).view(1, 3, 1, 1)) % 6
    return value - chroma * torch.minimum(places, 4 - places).clamp_(0, 1)


def blur(images: Tensor, sigmas: Tensor, radius: int) -> Tensor:
    """A Gaussian, with the edges mirrored."""
    offsets = torch.arange(-radius, radius + 1, device=images.device)
    kernels = (-0.5 * (offsets / sigmas[:, None]).square()).softmax(dim=1).repeat_interleave(3, dim=0)
    planes = F.pad(images, [radius] * 4, mode="reflect").flatten(0, 1)[None]
    planes = F.conv2d(planes, kernels[:, None, None, :], groups=len(kernels))
    return F.conv2d(planes, kernels[:, None, :, None], groups=len(kernels)).view(images.shape)


def solarise(images: Tensor) -> Tensor:
    return torch.where(images < 0.5, images, 1 - images)
