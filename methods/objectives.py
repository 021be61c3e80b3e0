"""Supervised and self-supervised objectives, as a part that any method can hold.

BYOL is from Grill et al. (2020), ReLICv2 from Tomasev et al. (2022), and SemPPL from Bošnjak et al. (2023).
"""

import hashlib
import math
import os
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import computed_field, field_validator
from torch import Tensor, nn
from torch.nn import functional as F

from clbench import Backbone, Batch, Settings, Training, View, from_recipe

_ALIASES = {"self-supervised": "relicv2", "ssl": "relicv2"}
# BYOL's two colour recipes, as probabilities of blur and of solarising.
_COLOURS = ((1.0, 0.0), (0.1, 0.2))
BYOL_MIN_AREA, RELIC_MIN_AREA = 0.08, 0.14


class SelfSupervision(Settings):
    hidden: int = from_recipe(4096, ge=1)
    projection: int = from_recipe(256, ge=1)
    ema: float = from_recipe(0.996, ge=0, le=1)
    """How much of itself the target keeps in the first step. It rises to 1 in the last."""
    min_area: float | None = from_recipe(None, gt=0, le=1)
    """Of a large view. None stands for 0.08 in BYOL, and 0.14 in the others."""
    blur: bool = from_recipe(True)
    large_views: int = from_recipe(4, ge=1)
    small_views: int = from_recipe(2, ge=0)
    small_size: float = from_recipe(0.43, gt=0, le=1)
    """A small view's side, as a share of the input's: 96 px of 224."""
    min_small_area: float = from_recipe(0.05, gt=0, le=1)
    negatives: int = from_recipe(10, ge=1)
    temperature: float = from_recipe(0.2, gt=0)
    contrast_weight: float = from_recipe(0.3, ge=0)
    invariance_weight: float = from_recipe(0.1, ge=0)
    """At 5, the value recalled for SemPPL, a small network learnt nothing."""
    masks: str | None = from_recipe(None)
    """A folder of saliency masks."""
    masking: float = from_recipe(0.1, ge=0, le=1)
    label_fraction: float = from_recipe(0.1, ge=0, le=1)
    queue_size: int = from_recipe(81_920, ge=1)
    """20 batches of 4,096."""
    semantic_positives: int = from_recipe(3, ge=1)
    semantic_weight: float = from_recipe(0.2, ge=0)

    @field_validator("masks")
    @classmethod
    def _holds_masks(cls, folder: str | None) -> str | None:
        if folder is not None and not any(Path(folder).expanduser().glob("*.png")):
            raise ValueError("that is not a folder with PNG files. Give the folder of the saliency masks")
        return folder

    @computed_field  # type: ignore[prop-decorator]
    @property
    def masks_listing(self) -> str | None:
        """Makes other masks in the same folder another run."""
        return self.masks and _listing_digest(Path(self.masks).expanduser().resolve())


class ObjectiveRecipe(Training):
    objective: Literal[
        "supervised",
        "byol",
        "relicv2",
        "semppl",
        "supervised+byol",
        "supervised+relicv2",
        "supervised+semppl",
    ] = from_recipe("supervised")
    ssl: SelfSupervision = SelfSupervision()
    objective_settings: ClassVar[tuple[str, ...]] = ("objective", "ssl")

    @field_validator("objective", mode="before")
    @classmethod
    def _in_the_papers_words(cls, name: Any) -> Any:
        return (
            "+".join(_ALIASES.get(part, part) for part in name.split("+")) if isinstance(name, str) else name
        )


@cache
def _listing_digest(folder: Path) -> str:
    """Names and sizes only: reading a million masks would hold up every command."""
    with os.scandir(folder) as entries:
        listing = sorted((entry.name, entry.stat().st_size) for entry in entries)
    return hashlib.sha256(repr(listing).encode()).hexdigest()[:16]


def target_momentum(initial: float, step: int, steps: int) -> float:
    return 1 - (1 - initial) * (1 + math.cos(math.pi * step / steps)) / 2


class Twins(nn.Module):
    """Holds all but the online backbone, which stays the method's own and is passed to `forward`."""

    def __init__(self, backbone: Backbone, settings: SelfSupervision) -> None:
        super().__init__()
        self.settings = settings
        self.projector = self._mlp(backbone.num_features)
        self.predictor = self._mlp(settings.projection)
        self.target = deepcopy(nn.Sequential(backbone, self.projector)).requires_grad_(False)

    def _mlp(self, inputs: int) -> nn.Module:
        hidden, outputs = self.settings.hidden, self.settings.projection
        return nn.Sequential(
            nn.Linear(inputs, hidden),
            nn.BatchNorm1d(hidden),
            nn.ReLU(),
            nn.Linear(hidden, outputs, bias=False),
        )

    def colours(self, number: int, view: View) -> View:
        blur, solarise = _COLOURS[number % 2]
        return replace(view, blur=blur * self.settings.blur, solarise=solarise)

    def embed_views(
        self,
        backbone: Backbone,
        batch: Batch,
        views: list[View],
        targets: int,
        projected: list[tuple[Tensor, Tensor]] | None = None,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Unit vectors: the online network's of all views, and the target's of the first `targets`.

        They cover the images of all processes, so that negatives do. `projected` is given each view's images
        and their online projections.
        """
        self._follow(backbone, batch)
        online, target = [], []
        for number, view in enumerate(views):
            images = batch.view(self.colours(number, view), str(number))
            projection = self.projector(backbone(images))
            online.append(F.normalize(self.predictor(projection).float(), dim=1))
            if projected is not None:
                projected.append((images, projection))
            if number < targets:
                with torch.no_grad():
                    target.append(F.normalize(self.target(images).float(), dim=1))
        return list(map(batch.gather, online)), list(map(batch.gather, target))

    @torch.no_grad()
    def _follow(self, backbone: Backbone, batch: Batch) -> None:
        """The update that follows the previous optimiser step. BatchNorm statistics are the target's own."""
        if batch.step and batch.opens_step:
            moved = 1 - target_momentum(self.settings.ema, batch.step - 1, batch.steps)
            online = [*backbone.parameters(), *self.projector.parameters()]
            torch._foreach_lerp_([*self.target.parameters()], [*online], moved)


def byol_loss(online: list[Tensor], target: list[Tensor]) -> Tensor:
    """Of unit vectors. The two directions are summed, not averaged."""
    cosines = (online[0] * target[1] + online[1] * target[0]).sum(dim=1)
    return (4 - 2 * cosines).mean()


class BYOL(Twins):
    def forward(
        self, backbone: Backbone, batch: Batch, projected: list[tuple[Tensor, Tensor]] | None = None
    ) -> Tensor:
        view = View(area=(self.settings.min_area or BYOL_MIN_AREA, 1.0))
        return byol_loss(*self.embed_views(backbone, batch, [view, view], targets=2, projected=projected))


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
        least, masks = settings.min_area or RELIC_MIN_AREA, settings.masks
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


_SELF_SUPERVISED = {"byol": BYOL, "relicv2": ReLICv2, "semppl": SemPPL}


class Objective(nn.Module):
    """The loss that `config.objective` names. The head always learns from labels; the backbone only if
    the objective says `supervised`."""

    def __init__(self, backbone: Backbone, config: ObjectiveRecipe) -> None:
        super().__init__()
        self.supervised = config.objective.startswith("supervised")
        kind = _SELF_SUPERVISED.get(config.objective.removeprefix("supervised+"))
        self.self_supervised = kind(backbone, config.ssl) if kind else None

    def forward(
        self, backbone: Backbone, head: Callable[[Tensor], Tensor], batch: Batch, first_class: int = 0
    ) -> Tensor:
        loss = self.of_labels(backbone, head, batch, first_class)
        return loss if self.self_supervised is None else loss + self.self_supervised(backbone, batch)

    def of_labels(
        self, backbone: Backbone, head: Callable[[Tensor], Tensor], batch: Batch, first_class: int = 0
    ) -> Tensor:
        """Cross-entropy covers the logits from `first_class` on."""
        with torch.set_grad_enabled(self.supervised and torch.is_grad_enabled()):
            features = backbone(batch.images)
        return F.cross_entropy(head(features)[:, first_class:], batch.labels - first_class)
