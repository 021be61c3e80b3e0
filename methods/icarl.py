"""iCaRL (Rebuffi et al., CVPR 2017): exemplars chosen by herding, distillation, and their nearest mean."""

from copy import deepcopy
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clbench import Backbone, Batch, LinearHead, Task, fit, from_recipe
from clbench.methods.losses import distillation
from clbench.methods.ncm import CosineToMeans
from clbench.methods.recipes import LaterDecay
from clbench.methods.rehearsal import Rehearsal, RehearsalRecipe


class ICaRL(Rehearsal):
    data_parallel = merges_classes = True

    class Config(RehearsalRecipe, LaterDecay):
        outputs: Literal["sigmoid", "softmax"] = from_recipe("sigmoid")
        """The paper's binary cross-entropies, or cross-entropy with distillation, as in LAMDA-PILOT."""
        temperature: float = from_recipe(2.0, gt=0)
        mirror: bool = from_recipe(True)
        """Whether the mirror images of the exemplars count towards the means."""

    def __init__(self, backbone: Backbone, config: Config) -> None:
        super().__init__(backbone, config)
        self.classifier = LinearHead(backbone.num_features)
        """Only for training. It has a row for every class of the stream."""
        self.head = CosineToMeans(backbone.num_features)

    def learn(self, task: Task) -> None:
        self.classifier.grow(task.class_count - len(self.classifier.bias), train_old=True)
        teacher = deepcopy(nn.Sequential(self.backbone, self.classifier)).eval()
        both = task.with_memory(self.memory)
        fit(both, partial(self.distilled_loss, teacher), self.parameter_groups(), self.config.for_task(task))
        self.choose_exemplars(task, both)
        if len(self.memory):
            exemplars = task.select([]).with_memory(self.memory)
            features, labels = exemplars.map(self.directions), exemplars.labels
            for label in labels.unique().tolist():
                self.head.means[label] = features[labels == label].mean(dim=0)

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [
            {"params": self.backbone.parameters(), "lr": self.config.backbone_lr},
            {"params": self.classifier.parameters(), "lr": self.config.head_lr},
        ]

    def distilled_loss(self, teacher: nn.Module, batch: Batch) -> Tensor:
        logits, old = self.classifier(self.backbone(batch.images)), batch.classes.start
        with torch.no_grad():
            earlier = teacher(batch.images)[:, :old] if old else logits[:, :0].detach()
        if self.config.outputs == "softmax":
            kept = distillation(logits, earlier, self.config.temperature) if old else 0
            return F.cross_entropy(logits[:, : batch.classes.stop], batch.labels) + kept
        targets = F.one_hot(batch.labels, logits.shape[1]).float()
        distilled = [label for label in range(old) if label not in batch.revisited]
        targets[:, distilled] = earlier[:, distilled].sigmoid()
        # The authors take the mean over the outputs, and make up for it with a learning rate of 2.
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="sum") / len(batch)

    def directions(self, batch: Batch) -> Tensor:
        views = [batch.images, batch.images.flip(3)] if self.config.mirror else [batch.images]
        return torch.stack([F.normalize(self.backbone(view), dim=1) for view in views]).mean(dim=0)

    def choose_exemplars(self, task: Task, both: Task) -> None:
        """An earlier class keeps its first exemplars. One with new images is herded from all it has."""
        share, labels = self.memory.capacity // task.classes.stop, both.labels
        herded = torch.isin(labels, task.labels)
        features = F.normalize(both.select(herded).features()[0], dim=1).cpu()
        chosen, means = [], F.pad(self.head.means, (0, 0, 0, len(task.classes)))
        for label in labels.unique().tolist():
            positions = (labels == label).nonzero()[:, 0]
            if len(own := features[labels[herded] == label]):
                # This mean stands if the memory is too small to give the class an exemplar.
                positions, means[label] = positions[herding(own, share)], own.mean(dim=0).to(task.device)
            chosen.append(positions[:share])
        self.head.means = means
        self.memory.keep([])
        self.memory.add(both, torch.cat(chosen))


def herding(features: Tensor, count: int) -> list[int]:
    """Each pick brings the mean of the picks as near as it can to the mean of all."""
    picks: list[int] = []
    mean = features.mean(dim=0)
    for number in range(1, min(count, len(features)) + 1):
        wanted = number * mean - features[picks].sum(dim=0)
        distances = (features - wanted).norm(dim=1)
        distances[picks] = torch.inf
        picks.append(int(distances.argmin()))
    return picks
