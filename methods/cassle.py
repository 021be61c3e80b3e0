"""CaSSLe (Fini et al., CVPR 2022): new projections must still predict those of the previous stage."""

from copy import deepcopy
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clbench import Backbone, Batch, Task, from_recipe
from clbench.methods.objectives import BYOL
from clbench.methods.strategies import Continual, StrategyRecipe


class CaSSLe(Continual):
    data_parallel = True

    class Config(StrategyRecipe):
        objective: Literal["byol", "supervised+byol"] = "byol"
        distill_weight: float = from_recipe(1.0, ge=0)
        distill_hidden: int = from_recipe(2048, ge=1)

    def __init__(self, backbone: Backbone, config: Config) -> None:
        super().__init__(backbone, config)
        width, hidden = config.ssl.projection, config.distill_hidden
        self.to_previous = nn.Sequential(
            nn.Linear(width, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, width)
        )

    @property
    def byol(self) -> BYOL:
        assert isinstance(self.objective.self_supervised, BYOL)
        return self.objective.self_supervised

    def learn(self, task: Task) -> None:
        # It stays in training mode, as in the authors' code: its BatchNorm uses each batch's statistics.
        previous = deepcopy(nn.Sequential(self.backbone, self.byol.projector)).requires_grad_(False)
        self.train_on(task, partial(self.distilled_loss, previous))

    def distilled_loss(self, previous: nn.Module, batch: Batch) -> Tensor:
        projected: list[tuple[Tensor, Tensor]] = []
        loss = self.objective.of_labels(self.backbone, self.head, batch) + self.byol(
            self.backbone, batch, projected
        )
        distances = [
            2 - 2 * F.cosine_similarity(self.to_previous(projection).float(), previous(images).float()).mean()
            for images, projection in projected
        ]
        return loss + self.config.distill_weight * torch.stack(distances).mean()
