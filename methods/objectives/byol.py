"""BYOL (Grill et al., 2020): each of two views predicts the target's projection of the other."""

from torch import Tensor

from clbench import Backbone, Batch, View
from clbench.methods.objectives.twins import Twins

MIN_AREA = 0.08


def byol_loss(online: list[Tensor], target: list[Tensor]) -> Tensor:
    """Of unit vectors. The two directions are summed, not averaged."""
    cosines = (online[0] * target[1] + online[1] * target[0]).sum(dim=1)
    return (4 - 2 * cosines).mean()


class BYOL(Twins):
    def forward(
        self, backbone: Backbone, batch: Batch, projected: list[tuple[Tensor, Tensor]] | None = None
    ) -> Tensor:
        view = View(area=(self.settings.min_area or MIN_AREA, 1.0))
        return byol_loss(*self.embed_views(backbone, batch, [view, view], targets=2, projected=projected))
