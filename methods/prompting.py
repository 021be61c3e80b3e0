"""What L2P and DualPrompt share: a frozen ViT, and prompts that each image picks for itself.

The authors' code lets a test batch vote on its prompts, which leaks the task. Nothing here does.
"""

from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from clbench import Batch, Method, Need, Settings, Task, Training, fit, from_recipe
from clbench.methods.losses import task_cross_entropy

REFERENCE_BATCH = 256


class PromptRecipe(Training):
    optimizer: Literal["sgd", "adam", "adamw"] = "adam"
    weight_decay: float = 0.0
    schedule: Literal["constant", "step", "cosine"] = "constant"
    clip_norm: float = 1.0
    fresh_norm: bool = False
    base_lr: float = from_recipe(0.03, gt=0)
    """The rate at a batch of 256; it scales with the batch."""
    pull_weight: float = from_recipe(1.0, ge=0)


def new_prompt(*shape: int) -> Tensor:
    return torch.empty(shape).uniform_(0, 0.01)


class PromptMethod(Method):
    data_parallel = True
    Config: ClassVar[type[Settings]] = PromptRecipe
    needs = frozenset({Need.VIT})

    @property
    def vit(self) -> Any:
        return self.backbone.net

    def prompted(self, images: Tensor, *, learning: bool) -> tuple[Tensor, Tensor]:
        """Each image's features, and the summed cosine between its query and the keys it used."""
        raise NotImplementedError

    def embed(self, images: Tensor) -> Tensor:
        return self.prompted(images, learning=False)[0]

    def learn(self, task: Task) -> None:
        self.head.grow(len(task.classes))
        own = [parameter for name, parameter in self.named_parameters() if not name.startswith("backbone.")]
        fit(
            task,
            self.loss,
            [{"params": own, "lr": self.config.base_lr * self.config.batch_size / REFERENCE_BATCH}],
        )

    def loss(self, batch: Batch) -> Tensor:
        features, closeness = self.prompted(batch.images, learning=True)
        return task_cross_entropy(self.head(features), batch) - self.config.pull_weight * closeness.mean()

    def cosines(self, images: Tensor, keys: Tensor) -> Tensor:
        """images x keys. The query is the feature of a pass without prompts."""
        with torch.no_grad():
            queries = self.backbone(images)
        return F.normalize(queries, dim=1) @ F.normalize(keys, dim=1).T

    def tokens(self, images: Tensor) -> Tensor:
        """What enters the first block."""
        return self.vit.norm_pre(self.vit._pos_embed(self.vit.patch_embed(images)))
