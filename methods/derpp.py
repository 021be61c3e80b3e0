"""Dark experience replay++ (Buzzega et al., 2020)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from clbench import Batch, from_recipe
from clbench.methods.replay import Replay, ReplayRecipe


class DERPlusPlus(Replay):
    class Config(ReplayRecipe):
        logit_weight: float = from_recipe(0.1, ge=0)
        """The paper's alpha."""
        label_weight: float = from_recipe(0.5, ge=0)
        """The paper's beta."""

    def loss(self, batch: Batch) -> Tensor:
        if len(self.memory):
            parts = [batch, self.draw(batch, "logits"), self.draw(batch, "labels")]
            logits, dark, labelled = self(torch.cat([part.images for part in parts])).split(
                list(map(len, parts))
            )
            replayed = self.config.logit_weight * logit_error(dark, parts[1].extras["logits"])
            replayed = replayed + self.config.label_weight * F.cross_entropy(labelled, parts[2].labels)
        else:
            logits = self(batch.images)
            replayed = logits.new_zeros(())
        self.memory.offer(batch, logits=logits)
        return F.cross_entropy(logits, batch.labels) + replayed


def logit_error(logits: Tensor, stored: list[Tensor]) -> Tensor:
    """Mean squared error over the logits that existed when each image was stored."""
    matching = [row[: len(target)] for row, target in zip(logits, stored, strict=True)]
    return F.mse_loss(torch.cat(matching), torch.cat(stored))
