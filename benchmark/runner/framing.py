"""Whether to crop a user's images. A crop magnifies a subject in the centre, and loses one at an edge."""

import json
import logging
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from clbench.backbones.source import BackboneSource
from clbench.data.images import ImageSet
from clbench.files import cache_dir, fingerprint, write_text
from clbench.learning.passes import inference_batch_size
from clbench.learning.transforms import Transform
from clbench.progress import progress_bar
from clbench.protocol.benchmark import Pipeline

WHOLE = {"augmentation": "none", "test_crop": 1.0, "keep_aspect": False}
SAMPLED_IMAGES, MAX_CLASSES = 500, 100
# Of the way from chance to a perfect score. Features that know less than this say nothing about framing.
LEAST_SKILL = 0.25

log = logging.getLogger(__name__)


def with_best_framing(
    cropped: Pipeline, train: ImageSet, source: BackboneSource, device: torch.device
) -> Pipeline:
    """Whole images, unless the backbone tells the training images' classes apart better when cropped."""
    whole = cropped.model_copy(update=WHOLE)
    classes = np.unique(train.labels)
    classes = classes[:: -(-len(classes) // MAX_CLASSES)]
    sample = train.of_classes(classes.tolist()).first_per_class(SAMPLED_IMAGES // len(classes))
    key = fingerprint([sample.fingerprint, source.fingerprint, cropped.model_dump()])
    # Remembered, so that a repeated command finds its runs without a pass through the backbone.
    path, crops = cache_dir() / "framing" / f"{key[:32]}.json", None
    with suppress(OSError, ValueError):
        crops = json.loads(path.read_bytes())
    if not isinstance(crops, bool):
        backbone = source.build(cropped.size, pretrained=True).to(device).eval()
        right = [_recognised(backbone, sample, Transform(each, device)) for each in (cropped, whole)]
        crops = _is_clearly_better(*right, chance=1 / len(classes))
        with suppress(OSError):
            write_text(path, json.dumps(crops), durable=False)
    log.info(
        "Images are cropped, which tells their classes apart better."
        if crops
        else "Images are used whole, resized to a square."
    )
    return cropped if crops else whole


@torch.no_grad()
def _recognised(backbone: torch.nn.Module, images: ImageSet, transform: Transform) -> Tensor:
    """For each image, whether its nearest class mean is its own. That mean leaves the image out."""
    parts = []
    with progress_bar("Choosing the crop", len(images)) as advance:
        for batch in images.batches(inference_batch_size(transform)):
            parts.append(backbone(transform.plain(batch)).cpu())
            advance(len(batch))
    features, labels = torch.cat(parts), torch.from_numpy(np.unique(images.labels, return_inverse=True)[1])
    sums = F.one_hot(labels).to(features).T @ features
    cosines = F.normalize(features) @ F.normalize(sums).T
    cosines[torch.arange(len(labels)), labels] = F.cosine_similarity(features, sums[labels] - features)
    return cosines.argmax(dim=1) == labels


def _is_clearly_better(first: Tensor, second: Tensor, *, chance: float) -> bool:
    """By more than one standard deviation of a sign test."""
    wins, losses = int((first & ~second).sum()), int((second & ~first).sum())
    is_skilled = float(first.float().mean()) > chance + LEAST_SKILL * (1 - chance)
    return is_skilled and wins - losses > (wins + losses) ** 0.5
