"""The floor: the bare backbone's passes over ready tensors, with no optimiser, head or data."""

from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
from torch import Tensor, nn
from workload import seconds_of

from clbench.backbones.arithmetic import Arithmetic
from clbench.runner.job import Job

LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}
INFERENCE_BATCHES = (64, 256)
TRIAL_STEPS = 8


@dataclass(frozen=True)
class Floor:
    training: float
    inference: float
    layouts: str


def measure_floor(
    job: Job, device: torch.device, arithmetic: Arithmetic, trained: int, inferred: int
) -> Floor:
    """At the run's own precision and compilation, and in whichever layout and batch size is fastest."""
    batch_size = job.configuration.plain()["batch_size"]
    to_train = {name: _Passes(job, device, arithmetic, name, batch_size, training=True) for name in LAYOUTS}
    to_infer = {
        f"{name} in batches of {size}": _Passes(job, device, arithmetic, name, size, training=False)
        for name, size in product(LAYOUTS, INFERENCE_BATCHES)
    }
    training, inference = (min(kind, key=lambda name: kind[name].trial()) for kind in (to_train, to_infer))
    return Floor(
        to_train[training].seconds(trained),
        to_infer[inference].seconds(inferred),
        f"training {training}, inference {inference}",
    )


class _Passes:
    def __init__(
        self,
        job: Job,
        device: torch.device,
        arithmetic: Arithmetic,
        layout: str,
        batch_size: int,
        *,
        training: bool,
    ) -> None:
        backbone, size = job.build_backbone(), job.setup.pipeline.size
        backbone.freeze_batchnorm_statistics()
        self.net: nn.Module = backbone.train(training).net.to(device, memory_format=LAYOUTS[layout])
        if arithmetic.may_compile and training:
            self.net.compile()
        self.images = torch.randn(batch_size, 3, size, size, device=device).contiguous(
            memory_format=LAYOUTS[layout]
        )
        self.device, self.arithmetic, self.training = device, arithmetic, training

    def trial(self) -> float:
        self.seconds(2 * len(self.images))
        return self.seconds(TRIAL_STEPS * len(self.images)) / len(self.images)

    def seconds(self, images: int) -> float:
        steps = max(1, round(images / len(self.images)))
        return seconds_of(partial(self._run, steps), self.device) * images / (steps * len(self.images))

    def _run(self, steps: int) -> None:
        if not self.training:
            with torch.no_grad(), self.arithmetic.autocast():
                for _ in range(steps):
                    self.net(self.images)
            return
        for _ in range(steps):
            with self.arithmetic.autocast():
                features: Tensor = self.net(self.images)
            features.float().square().mean().backward()
            self.net.zero_grad()
