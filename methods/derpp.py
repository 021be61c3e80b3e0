"""Dark experience replay++ (Buzzega et al., 2020)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from clbench import Batch, from_recipe
from clbench.methods.losses import mean_over
from clbench.methods.replay import Replay, ReplayRecipe


class DERPlusPlus(Replay):
    data_parallel = merges_classes = True

    class Config(ReplayRecipe):
        logit_weight: float = from_recipe(0.1, ge=0)
        """The paper's alpha."""
        label_weight: float = from_recipe(0.5, ge=0)
        """The paper's beta."""

    def loss(self, batch: Batch) -> Tensor:
        if len(self.memory):
            dark, labelled = self.draw(batch, "logits"), self.draw(batch, "labels")
            parts = [batch, dark, labelled]
            logits, of_dark, of_labelled = self(torch.cat([p.images for p in parts])).split(
                list(map(len, parts))
            )
            errors = squared_errors(of_dark, dark.extras["logits"])
            entropies = F.cross_entropy(of_labelled, labelled.labels, reduction="none")
            replayed = self.config.logit_weight * mean_over(errors, dark.extra_sizes["logits"], batch)
            replayed = replayed + self.config.label_weight * mean_over(entropies, labelled.whole, batch)
        else:
            logits = self(batch.images)
            replayed = logits.new_zeros(())
        self.memory.offer(batch, logits=logits)
        return F.cross_entropy(logits, batch.labels) + replayed


def squared_errors(logits: Tensor, stored: list[Tensor]) -> Tensor:
    """Of the logits that existed when each image was stored."""
    errors = [row[: len(target)] - target for row, target in zip(logits, stored, strict=True)]
    return torch.cat([logits.new_zeros(0), *errors]).square()
