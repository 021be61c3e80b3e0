"""Supervised and self-supervised objectives, as a part that any method can hold."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clbench import Backbone, Batch
from clbench.methods.objectives.byol import BYOL
from clbench.methods.objectives.relic import ReLICv2
from clbench.methods.objectives.semppl import SemPPL
from clbench.methods.objectives.settings import ObjectiveRecipe, SelfSupervision

__all__ = ["BYOL", "Objective", "ObjectiveRecipe", "ReLICv2", "SelfSupervision", "SemPPL"]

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
