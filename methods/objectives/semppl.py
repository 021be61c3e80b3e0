"""SemPPL (Bošnjak et al., 2023): ReLICv2, plus positives that share an image's label or pseudo-label."""

from itertools import product

import numpy as np
import torch
from torch import Tensor

from clbench import Backbone, Batch
from clbench.methods.objectives.relic import ReLICv2, draw_candidates, log_odds
from clbench.methods.objectives.settings import SelfSupervision


def has_label(digests: list[bytes], fraction: float) -> np.ndarray:
    """The same images in every run. Subsets are chosen by a digest's start, so this reads its end."""
    return np.array([int.from_bytes(digest[-4:]) < fraction * 2**32 for digest in digests])


def pseudo_labels(online: list[Tensor], queues: Tensor, labels: Tensor) -> Tensor:
    """Each online view asks each queue for its nearest entry. The majority wins, and in a tie the lowest."""
    votes = torch.stack(
        [labels[(view @ queue.T).argmax(dim=1)] for view, queue in product(online, queues)], 1
    )
    votes = votes.sort(dim=1).values
    support = (votes[:, :, None] == votes[:, None]).sum(dim=2)
    return votes.gather(1, support.argmax(dim=1, keepdim=True))[:, 0]


def draw_positives(wanted: Tensor, labels: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """For each uniform draw, a queue entry with its row's label; and whether the queue has any."""
    in_order, entries = labels.sort(stable=True)
    first = torch.searchsorted(in_order, wanted)
    counts = torch.searchsorted(in_order, wanted, right=True) - first
    places = first[:, None] + (draws * counts[:, None]).long().minimum(counts[:, None] - 1)
    return entries[places.clamp(0, len(labels) - 1)], counts > 0


class SemPPL(ReLICv2):
    queues: Tensor
    """For each large view, the target's vectors of the latest labelled images."""
    queue_labels: Tensor

    def __init__(self, backbone: Backbone, settings: SelfSupervision) -> None:
        super().__init__(backbone, settings)
        self.register_buffer("queues", torch.empty(settings.large_views, 0, settings.projection))
        self.register_buffer("queue_labels", torch.empty(0, dtype=torch.int64))

    def loss(self, online: list[Tensor], target: list[Tensor], batch: Batch) -> Tensor:
        settings, loss = self.settings, super().loss(online, target, batch)
        rows = np.flatnonzero(has_label(batch.gathered_digests, settings.label_fraction))
        labelled = batch.to_device(rows)
        known = batch.gather(batch.labels)[labelled]
        if len(self.queue_labels):
            with torch.no_grad():
                labels = pseudo_labels(online[: len(target)], self.queues, self.queue_labels)
            labels[labelled] = known
            semantic = self.semantic_loss(online, target, labels, batch)
            loss = loss + settings.contrast_weight * settings.semantic_weight * semantic
        capacity = settings.queue_size
        self.queues = torch.cat([self.queues, torch.stack(target)[:, labelled]], dim=1)[:, -capacity:]
        self.queue_labels = torch.cat([self.queue_labels, known])[-capacity:]
        return loss

    def semantic_loss(
        self, online: list[Tensor], target: list[Tensor], labels: Tensor, batch: Batch
    ) -> Tensor:
        """The contrastive term, with a queue entry for the positive; 0 for a label that the queue lacks."""
        settings, random, losses = self.settings, batch.random("semantic"), []
        for anchors, (others, queue) in product(online, zip(target, self.queues, strict=True)):
            negatives = others[
                batch.to_device(draw_candidates(len(anchors), settings.negatives, random))[:, 1:]
            ]
            draws = torch.from_numpy(random.random((len(anchors), settings.semantic_positives), np.float32))
            entries, found = draw_positives(labels, self.queue_labels, batch.to_device(draws))
            for positives in queue[entries].unbind(dim=1):
                choices = torch.cat([positives[:, None], negatives], dim=1)
                losses.append((-log_odds(anchors, choices, settings.temperature)[:, 0] * found).mean())
        return torch.stack(losses).mean()
