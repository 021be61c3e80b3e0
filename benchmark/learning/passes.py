"""One pass over images without training: metered, shared among processes, and fed ahead."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from clbench.data.images import Indices
from clbench.learning import distributed
from clbench.learning.classifier import Classifier
from clbench.learning.feeding import made_ahead
from clbench.learning.meter import FlopRate, Meter
from clbench.learning.transforms import Transform
from clbench.progress import progress_bar

# Inference keeps no activations for a backward pass, so it fits more images than a micro-batch.
INFERENCE_PER_MICRO_BATCH = 4

Made = TypeVar("Made")


@contextmanager
def eval_mode(module: nn.Module) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training


def inference_batch_size(transform: Transform, micro_batch: int | None = None) -> int:
    """Small images need large batches, or reading the weights costs more than using them."""
    usual = 32 if transform.device.type == "cpu" else 256
    size = usual * max(1, min(16, 160**2 // transform.pipeline.size**2))
    return min(size, INFERENCE_PER_MICRO_BATCH * (micro_batch or size))


@dataclass(frozen=True)
class Pass:
    method: Classifier
    meter: Meter
    device: torch.device
    title: str
    compiles: bool = False
    """Not for a pass in which a method may add hooks, because each would cost a compilation."""

    def over(
        self,
        order: Indices,
        size: int,
        make: Callable[[Indices], Made],
        use: Callable[[Made], Tensor],
        *,
        overlap: bool,
    ) -> Iterator[Tensor]:
        """`use` of this process's batches, in eval mode. `distributed.interleaved` joins those of all."""
        own = np.array_split(order, range(size, len(order), size))[distributed.rank() :: distributed.size()]
        images, rate, meter = sum(map(len, own)), FlopRate(), self.meter
        batches = made_ahead(make, own, self.device, wanted=overlap)
        with (
            eval_mode(self.method),
            self.method.backbone.compute_mode.weights_cast_once(),
            progress_bar(self.title, images) as advance,
        ):
            for positions in own:
                with meter.watching(False), meter.phase("data"):
                    batch = next(batches)
                # The first batch is measured, which needs the separate operations.
                is_usual = len(positions) == size and rate.per_image is not None
                with (
                    self.method.backbone.compute_mode.compiling_if(self.compiles and is_usual),
                    meter.charged(len(positions), rate, times=len(order) / images),
                ):
                    output = use(batch)
                yield output
                advance(len(positions))
