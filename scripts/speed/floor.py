"""The floor: the bare backbone's passes over ready tensors, with no optimiser, head or data."""

from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
from torch import Tensor, nn
from workload import seconds_of

from clbench.backbones.compute_mode import ComputeMode
from clbench.runner.spec import RunSpec

LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}
INFERENCE_BATCHES = (64, 256)
TRIAL_STEPS = 8


@dataclass(frozen=True)
class Floor:
    training: float
    inference: float
    layouts: str


def measure_floor(
    spec: RunSpec, device: torch.device, compute_mode: ComputeMode, trained: int, inferred: int
) -> Floor:
    """At the run's own precision and compilation, and in whichever layout and batch size is fastest."""
    batch_size = spec.configuration.plain()["batch_size"]
    to_train = {
        name: _Passes(spec, device, compute_mode, name, batch_size, training=True) for name in LAYOUTS
    }
    to_infer = {
        f"{name} in batches of {size}": _Passes(spec, device, compute_mode, name, size, training=False)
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
        spec: RunSpec,
        device: torch.device,
        compute_mode: ComputeMode,
        layout: str,
        batch_size: int,
        *,
        training: bool,
    ) -> None:
        backbone, size = spec.build(None)[0].backbone, spec.setup.pipeline.size
        backbone.freeze_batchnorm_statistics()
        self.net: nn.Module = backbone.train(training).net.to(device, memory_format=LAYOUTS[layout])
        if compute_mode.may_compile and training:
            self.net.compile()
        self.images = torch.randn(batch_size, 3, size, size, device=device).contiguous(
            memory_format=LAYOUTS[layout]
        )
        self.device, self.compute_mode, self.training = device, compute_mode, training

    def trial(self) -> float:
        self.seconds(2 * len(self.images))
        return self.seconds(TRIAL_STEPS * len(self.images)) / len(self.images)

    def seconds(self, images: int) -> float:
        steps = max(1, round(images / len(self.images)))
        return seconds_of(partial(self._run, steps), self.device) * images / (steps * len(self.images))

    def _run(self, steps: int) -> None:
        if not self.training:
            with torch.no_grad(), self.compute_mode.autocast():
                for _ in range(steps):
                    self.net(self.images)
            return
        for _ in range(steps):
            with self.compute_mode.autocast():
                features: Tensor = self.net(self.images)
            features.float().square().mean().backward()
            self.net.zero_grad()
