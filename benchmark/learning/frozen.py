"""Frozen backbones, whose features are computed once and kept on disk."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import timm
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from clbench.data.images import ImageSet
from clbench.files import fingerprint
from clbench.learning.meter import FlopRate, Meter
from clbench.learning.randomness import random_at
from clbench.learning.state import digest, load_tree, save_tree
from clbench.learning.transforms import Transform
from clbench.progress import progress_bar

_TEST_TRANSFORM = {"image_size", "mean", "std", "test_crop", "keep_aspect"}
_KNOWN_CODE = ("torch.", "timm.", "clbench.backbones.")

log = logging.getLogger(__name__)


@contextmanager
def eval_mode(module: nn.Module) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training


def inference_batch_size(transform: Transform) -> int:
    """Small images need large batches, or reading the weights costs more than using them."""
    usual = 64 if transform.device.type == "cpu" else 256
    return usual * max(1, min(8, (64 // transform.pipeline.size) ** 2))


class Frozen:
    """`self.embed = Frozen(backbone)` lets the harness serve a method's features from its cache."""

    def __init__(self, backbone: nn.Module) -> None:
        self.backbone = backbone

    def __call__(self, images: Tensor) -> Tensor:
        with torch.no_grad(), eval_mode(self.backbone):
            return self.backbone(images)


class FeatureCache:
    """One file per class, so that every class order and task split finds the same bits."""

    def __init__(
        self,
        folder: Path,
        transform: Transform,
        meter: Meter,
        method_key: str,
        known_weights: str | None = None,
    ) -> None:
        """`known_weights` is the digest of a backbone that never changes, which saves hashing it again."""
        self._known_weights = known_weights
        self._folder = folder
        self._transform = transform
        self._meter = meter
        self._method_key = method_key

    def features(self, frozen: Frozen, images: ImageSet, view: int | None = None) -> Tensor:
        """A hit costs as much as a miss, so the order of runs is moot."""
        rate = FlopRate()
        sample = self._transform.plain(images.read([0]))
        with self._meter.charged(1, rate):
            frozen(sample)
        self._meter.counts.inference_images += len(images)
        with self._meter.charged(len(images) - 1, rate):
            return self.uncharged(frozen, images, view)

    def uncharged(self, frozen: Frozen, images: ImageSet, view: int | None) -> Tensor:
        """Under the test transform, or under the training transform's random crop number `view`.

        Crops depend on no seed, so that all runs share them.
        """
        with self._meter.watching(False), progress_bar("Features", len(images)) as advance:
            folder = self._folder / self._key(frozen.backbone, view)
            parts = []
            for label in np.unique(images.labels).tolist():
                members = images.of_classes([label])
                path = folder / f"{members.fingerprint}.safetensors"
                parts.append(self._of_class(frozen, members, view, path))
                advance(len(members))
            return torch.cat(parts).to(self._transform.device)

    def _key(self, backbone: nn.Module, view: int | None) -> str:
        # Weights do not tell what a method's own layers or hooks compute, so those key on the method too.
        own_code = any(
            not type(part).__module__.startswith(_KNOWN_CODE)
            or part._forward_hooks
            or part._forward_pre_hooks
            or "forward" in vars(part)
            for part in backbone.modules()
        )
        return fingerprint(
            [
                self._known_weights or digest(backbone.state_dict()),
                [(repr(part), _plain_attributes(part)) for part in backbone.modules()],
                self._method_key if own_code else None,
                self._transform.pipeline.model_dump(include=_TEST_TRANSFORM if view is None else None),
                view,
                self._transform.pipeline.stored_side,
                [self._transform.device.type, "float32", torch.__version__, timm.__version__],
            ]
        )[:32]

    def _of_class(self, frozen: Frozen, images: ImageSet, view: int | None, path: Path) -> Tensor:
        with suppress(OSError, SafetensorError, KeyError, ValueError):
            return load_tree(path)
        transform, random = self._transform, random_at("view", view or 0, images.fingerprint)
        inputs = (
            transform.plain(batch) if view is None else transform.augmented(batch, random)
            for batch in images.batches(inference_batch_size(transform))
        )
        features = torch.cat([frozen(batch).cpu() for batch in inputs])
        try:
            save_tree(path, features)
        except (OSError, SafetensorError) as error:
            log.debug("Features were not cached: %s", error)
        return features


def _plain_attributes(module: nn.Module) -> dict[str, object]:
    """Settings such as the kind of pooling change features without showing in the weights."""
    items = vars(module).items()
    return {key: value for key, value in items if key != "training" and isinstance(value, str | int | float)}
