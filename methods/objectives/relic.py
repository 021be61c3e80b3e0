"""ReLICv2 (Tomasev et al., 2022): a contrastive loss over several crops, plus an invariance term."""

from itertools import product
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from clbench import Backbone, Batch, View
from clbench.methods.objectives.settings import SelfSupervision
from clbench.methods.objectives.twins import Twins

MIN_AREA = 0.14


def draw_candidates(images: int, negatives: int, random: np.random.Generator) -> Tensor:
    """Row i holds i, then its negatives: the images that follow it in a shuffled ring."""
    ring = random.permutation(images)
    places = np.argsort(ring)[:, None] + np.arange(min(negatives + 1, images))
    return torch.from_numpy(ring[places % images])


def log_odds(anchors: Tensor, choices: Tensor, temperature: float) -> Tensor:
    """Log-softmax of each anchor's cosines to its own row of `choices`."""
    return ((anchors[:, None] * choices).sum(dim=2) / temperature).log_softmax(dim=1)


def pair_loss(online: Tensor, target: Tensor, candidates: Tensor, settings: SelfSupervision) -> Tensor:
    log_p = log_odds(online, target[candidates], settings.temperature)
    log_q = log_odds(target, online[candidates], settings.temperature)
    # KL(P || Q), with no gradient through its sum of P log P.
    invariance = ((log_p.exp() * log_p).detach() - log_p.exp() * log_q).sum(dim=1)
    return (settings.invariance_weight * invariance - settings.contrast_weight * log_p[:, 0]).mean()


class ReLICv2(Twins):
    def forward(self, backbone: Backbone, batch: Batch) -> Tensor:
        online, target = self.embed_views(backbone, batch, self.views(backbone), self.settings.large_views)
        return self.loss(online, target, batch)

    def views(self, backbone: Backbone) -> list[View]:
        settings = self.settings
        least, masks = settings.min_area or MIN_AREA, settings.masks
        large = View(
            area=(least, 1.0), masking=settings.masking, masks=Path(masks).expanduser() if masks else None
        )
        # A ViT takes one size of input.
        size = 1.0 if backbone.is_vit else settings.small_size
        small = View(size=size, area=(min(settings.min_small_area, least), least))
        return [large] * settings.large_views + [small] * settings.small_views

    def loss(self, online: list[Tensor], target: list[Tensor], batch: Batch) -> Tensor:
        """The mean over every pair of an online view and a target view, the same view included."""
        random, losses = batch.random("negatives"), []
        for anchors, positives in product(online, target):
            candidates = batch.to_device(draw_candidates(len(anchors), self.settings.negatives, random))
            losses.append(pair_loss(anchors, positives, candidates, self.settings))
        return torch.stack(losses).mean()
