"""LoRanPAC (Peng et al., ICLR 2025): least squares on very many random features, through a truncated SVD."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clbench import Backbone, Frozen, Method, Settings, Task, from_recipe

ROWS_AT_ONCE = 10_000
# Below this share of the largest, a singular value is float32's rounding, as repeated images give.
NEGLIGIBLE = 1e-6


class TruncatedHead(nn.Module):
    projection: Tensor
    basis: Tensor
    values: Tensor
    """With `basis`, the leading singular values and vectors of all hidden features so far."""
    class_sums: Tensor
    weight: Tensor

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.register_buffer("projection", torch.randn(features, width))
        self.register_buffer("values", torch.empty(0))
        for name in ("basis", "class_sums", "weight"):
            self.register_buffer(name, torch.empty(width, 0))

    def hidden(self, features: Tensor) -> Tensor:
        return F.relu(features @ self.projection)

    def forward(self, features: Tensor) -> Tensor:
        return self.hidden(features) @ self.weight


class LoRanPAC(Method):
    trains_backbone = False
    merges_classes = True

    class Config(Settings):
        projection_width: int = from_recipe(100_000, ge=1)
        max_rank: int = from_recipe(10_000, ge=1)
        kept_share: float = from_recipe(0.75, gt=0, le=1)
        """The rank, as a share of the images so far or of the width, whichever is less."""

    def __init__(self, backbone: Backbone, config: Config) -> None:
        super().__init__(backbone, config)
        self.embed = Frozen(backbone)
        self.head = TruncatedHead(backbone.num_features, config.projection_width)
        self.images = 0

    def learn(self, task: Task) -> None:
        head, config = self.head, self.config
        head.class_sums = F.pad(head.class_sums, (0, len(task.classes)))
        for features, labels in zip(*(each.split(ROWS_AT_ONCE) for each in task.features()), strict=True):
            hidden = head.hidden(features)
            self.images += len(hidden)
            head.class_sums += hidden.T @ F.one_hot(labels, task.classes.stop).float()
            rank = min(config.max_rank, round(config.kept_share * min(self.images, config.projection_width)))
            head.basis, head.values = truncated(
                torch.cat([head.basis * head.values, hidden.T], dim=1), max(1, rank)
            )
        head.weight = head.basis @ (head.basis.T @ head.class_sums / head.values[:, None].square())


def truncated(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The leading left singular vectors and values. The smaller Gram matrix is far faster than an SVD."""
    device, is_tall = (
        matrix.device if matrix.is_cuda else torch.device("cpu"),
        matrix.shape[0] > matrix.shape[1],
    )

    def parts() -> Iterator[Tensor]:
        """A Gram matrix needs float64, which would not fit all at once."""
        return (part.to(device).double() for part in (matrix if is_tall else matrix.T).split(ROWS_AT_ONCE))

    squares, vectors = torch.linalg.eigh(sum(part.T @ part for part in parts()))
    rank = min(rank, int((squares > NEGLIGIBLE**2 * squares[-1]).sum()))
    values, vectors = squares.flip(0)[:rank].sqrt(), vectors.flip(1)[:, :rank]
    basis = torch.cat([(part @ vectors / values).float() for part in parts()]) if is_tall else vectors.float()
    return basis.to(matrix.device).contiguous(), values.float().to(matrix.device)
