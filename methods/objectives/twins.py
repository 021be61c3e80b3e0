"""What BYOL and its descendants share: an online network, and a moving average of it as the target."""

import math
from copy import deepcopy
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clbench import Backbone, Batch, View
from clbench.methods.objectives.settings import SelfSupervision

# BYOL's two colour recipes, as probabilities of blur and of solarising.
_COLOURS = ((1.0, 0.0), (0.1, 0.2))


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
