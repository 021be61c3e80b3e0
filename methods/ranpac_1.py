"""Version 1 of ranpac, so that its runs can be continued and repeated."""

from typing import Any, Literal

from torch import Tensor, nn
from torch.nn import functional as F

from clbench import Backbone, Batch, Frozen, LinearHead, Method, Task, Training, fit, from_recipe
from clbench.methods.adapters import ADAPTER_SCALE
from clbench.methods.ridge import RandomRidgeHead


class Adapted(nn.Module):
    """An MLP with a narrow one beside it, which adds nothing until it has trained."""

    def __init__(self, mlp: nn.Module, features: int, width: int) -> None:
        super().__init__()
        self.mlp = mlp
        self.adapter = nn.Sequential(nn.Linear(features, width), nn.ReLU(), nn.Linear(width, features))
        for parameter in self.adapter[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.mlp(tokens) + ADAPTER_SCALE * self.adapter(tokens)


class RanPAC1(Method):
    """Its adapters read after the LayerNorm, and train through a linear head."""

    merges_classes = learns_single_classes = True

    class Config(Training):
        schedule: Literal["constant", "step", "cosine"] = "cosine"
        fresh_norm: bool = False
        lr: float = from_recipe(0.01, gt=0)
        adapter_width: int = from_recipe(64, ge=0)
        """0 skips the first phase."""
        projection_width: int = from_recipe(2000, ge=1)
        ridge: float | None = from_recipe(None, gt=0)
        """None chooses it anew for each task."""

    def __init__(self, backbone: Backbone, config: Config) -> None:
        super().__init__(backbone, config)
        self.embed = Frozen(backbone)
        self.head = RandomRidgeHead(backbone.num_features, config.projection_width)
        net: Any = backbone.net
        if not (backbone.is_vit and all(hasattr(block, "mlp") for block in net.blocks)):
            self.notes.append("The first phase was skipped: its adapters need a ViT.")
        elif config.adapter_width:
            for block in net.blocks:
                block.mlp = Adapted(block.mlp, net.embed_dim, config.adapter_width)

    @classmethod
    def frozen_after(cls, config: Config) -> int:
        return 1 if config.adapter_width else 0

    def learn(self, task: Task) -> None:
        if task.index == 0:
            self.adapt(task)
        features, labels = task.features()
        self.head.update(features, labels, task.classes.stop, self.config.ridge, task.generator("ridge"))

    def adapt(self, task: Task) -> None:
        adapters = [
            p for part in self.modules() if isinstance(part, Adapted) for p in part.adapter.parameters()
        ]
        if not adapters:
            return
        head = LinearHead(self.backbone.num_features).to(task.device)
        head.grow(len(task.classes))

        def loss(batch: Batch) -> Tensor:
            return F.cross_entropy(head(self.backbone(batch.images)), batch.labels)

        fit(task, loss, [{"params": [*adapters, *head.parameters()], "lr": self.config.lr}])
