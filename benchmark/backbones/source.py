"""A backbone whose weights are on this machine, ready to be built."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from timm.layers import PatchEmbed
from torch import nn

from clbench.backbones.blueprint import Blueprint, State, load_strictly
from clbench.backbones.catalog import BackboneInfo
from clbench.backbones.model import Backbone
from clbench.backbones.store import weights_digest
from clbench.errors import InputError
from clbench.files import fingerprint

RANDOM_WEIGHTS_SEED = 0

Triple = tuple[float, float, float]


@dataclass(frozen=True)
class Weights:
    path: Path
    read: Callable[[Path], State]
    blueprint: Blueprint
    """The network exactly as these weights were trained: its epsilon, padding and pooling."""


@dataclass(frozen=True)
class BackboneSource:
    info: BackboneInfo
    architecture: str
    """Equal for all weights of one architecture: they share a scratch reference."""
    blueprint: Blueprint
    """The architecture in its standard form, so that the reference is the same whoever asks for it."""
    weights: Weights | None
    mean: Triple
    std: Triple
    image_size: int
    known_fingerprint: str = ""
    """Of weights that are not at hand, because a saved model has taken their place."""

    @cached_property
    def is_vit(self) -> bool:
        return (self.weights.blueprint if self.weights else self.blueprint).is_vit

    @cached_property
    def fingerprint(self) -> str:
        if self.known_fingerprint:
            return self.known_fingerprint
        if self.weights:
            # A configuration file beside the weights can make them compute something else.
            digest, options = weights_digest(self.weights.path), dict(self.weights.blueprint.options)
            return fingerprint([digest, repr(sorted(options.items()))]) if options else digest
        return fingerprint([self.info.name, RANDOM_WEIGHTS_SEED])

    @property
    def location(self) -> str:
        return str(self.weights.path) if self.weights else "generated from a fixed seed"

    def build(self, image_size: int, *, pretrained: bool) -> Backbone:
        """With `pretrained` no random state changes; without, weights come from torch's global generator."""
        if not pretrained:
            return self._assemble(self.blueprint, None, image_size)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(RANDOM_WEIGHTS_SEED)
            blueprint = self.weights.blueprint if self.weights else self.blueprint
            return self._assemble(blueprint, self.weights, image_size)

    def _assemble(self, blueprint: Blueprint, weights: Weights | None, image_size: int) -> Backbone:
        try:
            net, adapt = blueprint.create(image_size)
            self._check_patches(net, image_size)
            # timm's `num_features` is not the output's width where a layer follows the pooling.
            with torch.no_grad():
                features = net.eval()(torch.zeros(1, 3, image_size, image_size))
        except (AssertionError, ArithmeticError, RuntimeError, ValueError) as error:
            raise InputError(
                f"{self.info.name} cannot take RGB images of {image_size} px ({error}). "
                f"Its own size is {self.image_size}: use --override image_size={self.image_size}."
            ) from error
        if features.ndim != 2:
            raise InputError(
                f"{self.info.name} does not pool an image into one vector. Choose another model."
            )
        if weights:
            load_strictly(net, weights.read(weights.path), adapt, weights.path, self.architecture)
        return Backbone(net, features.shape[1]).train()

    def _check_patches(self, net: nn.Module, image_size: int) -> None:
        """timm would drop the pixels left over at the right and bottom edges without a word."""
        embedding = getattr(net, "patch_embed", None)
        if not isinstance(embedding, PatchEmbed) or embedding.proj.stride != embedding.patch_size:
            return
        side = embedding.patch_size[0]
        if image_size % side:
            below = image_size - image_size % side
            sizes = " or ".join(f"image_size={size}" for size in (below, below + side) if size > 0)
            raise InputError(
                f"{self.info.name} cuts images into patches of {side} px, and {image_size} px is not a "
                f"multiple of that. Use --override {sizes}."
            )
