"""FeatureAnchor: fine-tune slowly, and hold the features near those of the previous task's model."""

from copy import deepcopy

import torch
from torch import Tensor
from torch.nn import functional as F

from clbench import Batch, Method, Recipe, Task, fit


class FeatureAnchor(Method):
    class Config(Recipe):
        # Recipe brings epochs, rates and the optimiser. Each field here is one more --set key.
        drift_weight: float = 1.0

    def learn(self, task: Task) -> None:
        # Locals end with the task. To carry something to the next, use self.register_buffer in __init__.
        previous = deepcopy(self.backbone).eval()
        self.head.grow(len(task.classes))
        first_new = task.classes.start

        def loss(batch: Batch) -> Tensor:
            features = self.backbone(batch.images)
            # Over the new classes only, so that the old ones are not pushed down.
            value = F.cross_entropy(self.head(features)[:, first_new:], batch.labels - first_new)
            if task.index > 0:
                with torch.no_grad():
                    before = previous(batch.images)
                value = value + self.config.drift_weight * (1 - F.cosine_similarity(features, before).mean())
            return value

        groups = [
            {"params": self.backbone.parameters(), "lr": self.config.backbone_lr},
            {"params": self.head.parameters(), "lr": self.config.head_lr},
        ]
        fit(task, loss, groups)
