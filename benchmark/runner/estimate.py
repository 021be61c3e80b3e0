"""How long a plan will take, from a few timed batches of each backbone."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from clbench.backbones.compute_mode import image_layout
from clbench.learning import distributed
from clbench.learning.randomness import globals_restored
from clbench.runner.advice import is_out_of_memory
from clbench.runner.hardware import choose_compute_mode, prepare_network, tuned_for
from clbench.runner.setup import Setup
from clbench.runner.spec import RunSpec

# 20,000 images of 224 px. For less, the timing itself would be a noticeable part of the wait.
MIN_PIXELS_TO_ESTIMATE = 10**9
PIXELS_PER_TIMED_BATCH = {"cpu": 4 * 224**2, "mps": 16 * 224**2, "cuda": 64 * 224**2}
MIN_TIMED_SECONDS = 0.3


@dataclass(frozen=True)
class Work:
    """The images that one run sends through its backbone."""

    spec: RunSpec
    trained: int = 0
    evaluated: int = 0
    embedded: int = 0
    """By a frozen backbone, whose features serve the other runs on the same images too."""


@dataclass(frozen=True)
class TimeEstimate:
    methods: float
    references: float
    """Both in seconds, on one device."""

    def __str__(self) -> str:
        parts = {"the methods": self.methods, "the scratch references": self.references}
        times = " and ".join(f"{_rounded(seconds)} for {name}" for name, seconds in parts.items() if seconds)
        advice = " --no-reference leaves the references out." if self.methods and self.references else ""
        return f"Estimated time on one device, with nothing cached or resumed: {times}.{advice}"


def _rounded(seconds: float) -> str:
    units = {"days": 86400, "hours": 3600, "minutes": 60}
    unit, size = next(((unit, size) for unit, size in units.items() if seconds >= 2 * size), ("seconds", 1))
    return f"{float(f'{seconds / size:.2g}'):,g} {unit}"


def estimate_time(work: Sequence[Work], device: torch.device) -> TimeEstimate | None:
    if distributed.under_torchrun() or not all(item.spec.setup.located_backbone for item in work):
        return None
    pixels = sum(
        (item.trained + item.evaluated + item.embedded) * item.spec.setup.pipeline.size**2 for item in work
    )
    if pixels < MIN_PIXELS_TO_ESTIMATE:
        return None
    setups = {_network(item.spec.setup): item.spec.setup for item in work}
    try:
        speeds = {network: seconds_per_image(setup, device) for network, setup in setups.items()}
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return None
    seconds = {False: 0.0, True: 0.0}
    cached: dict[object, int] = {}
    for item in work:
        spec, (training, inference) = item.spec, speeds[_network(item.spec.setup)]
        images = spec.setup, spec.requires
        new = max(0, item.embedded - cached.get(images, 0))
        cached[images] = cached.get(images, 0) + new
        seconds[spec.is_reference] += item.trained * training + (item.evaluated + new) * inference
    return TimeEstimate(seconds[False], seconds[True])


def _network(setup: Setup) -> tuple[str, int]:
    return setup.architecture, setup.pipeline.size


def seconds_per_image(setup: Setup, device: torch.device) -> tuple[float, float]:
    """In training and in inference, uncompiled and with random weights."""
    size, execution = setup.pipeline.size, setup.execution
    count = min(max(2, PIXELS_PER_TIMED_BATCH[device.type] // size**2), execution.micro_batch or 128)
    with globals_restored(), tuned_for(device, execution):
        backbone = setup.backbone.build(size, pretrained=False).to(device)
        prepare_network(backbone, choose_compute_mode(execution, device, backbone))
        images = torch.randn(count, 3, size, size, device=device).contiguous(
            memory_format=image_layout(device.type)
        )
        with torch.enable_grad():
            training = _timed(lambda: backbone(images).sum().backward(), device)
        with torch.no_grad():
            inference = _timed(lambda: backbone.eval()(images), device)
    return training / count, inference / count


def _timed(call: Callable[[], object], device: torch.device) -> float:
    """The first call chooses kernels and takes memory, and does not count."""
    call()
    torch.get_device_module(device).synchronize()
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < MIN_TIMED_SECONDS or not calls:
        call()
        torch.get_device_module(device).synchronize()
        calls += 1
    return elapsed / calls
