"""Nearest class mean on a frozen backbone, also known as SimpleCIL."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clbench import Backbone, Frozen, Method, Settings, Task


class CosineToMeans(nn.Module):
    means: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.empty(0, features))

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(features, dim=1) @ F.normalize(self.means, dim=1).T


class NearestClassMean(Method):
    Config = Settings
    trains_backbone = False

    def __init__(self, backbone: Backbone, config: Settings) -> None:
        super().__init__(backbone, config)
        self.embed = Frozen(backbone)
        self.head = CosineToMeans(backbone.num_features)

    def learn(self, task: Task) -> None:
        features, labels = task.features()
        # Means of the raw features: normalising first would be another method.
        means = torch.stack([features[labels == label].mean(dim=0) for label in task.classes])
        # A probe's few images may lack a class.
        self.head.means = torch.cat([self.head.means, means.nan_to_num()])
