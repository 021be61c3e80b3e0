"""A linear head on a frozen backbone, at all the rates of a sweep at once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clbench.backbones.model import Backbone
from clbench.learning.frozen import Frozen
from clbench.learning.method import Method


class RateSweep(Method):
    """Trains each of `heads` as it would its only one. The Config needs an `lr`.

    In a sweep the harness adds a head for each further rate, so that one pass over the features serves all.
    """

    trains_backbone = False

    def __init__(self, backbone: Backbone, config: Any) -> None:
        super().__init__(backbone, config)
        self.embed = Frozen(backbone)
        self._rates: Sequence[float] = [config.lr]
        self._rivals = nn.ModuleList()

    @property
    def heads(self) -> list[Any]:
        return [self.head, *self._rivals]

    def parameter_groups(self) -> list[dict[str, Any]]:
        pairs = zip(self.heads, self._rates, strict=True)
        return [{"params": head.parameters(), "lr": rate} for head, rate in pairs]

    def logits_of_heads(self, features: Tensor, first_class: int = 0) -> Sequence[Tensor]:
        """Each head's logits from `first_class` on, out of one matrix product."""
        rows = [[part[first_class:] for part in head.as_linear()] for head in self.heads]
        weights, biases = (torch.cat(parts) for parts in zip(*rows, strict=True))
        return F.linear(features, weights, biases).chunk(len(rows), dim=1)

    def _spread(self, rates: Sequence[float]) -> None:
        self._rates, self._rivals = rates, nn.ModuleList(deepcopy(self.head) for _ in rates[1:])

    @contextmanager
    def _only(self, index: int) -> Iterator[None]:
        """Be the method that the rate at `index` alone would have made."""
        before = self.head, self._rivals
        self.head, self._rivals = self.heads[index], nn.ModuleList()
        try:
            yield
        finally:
            self.head, self._rivals = before
