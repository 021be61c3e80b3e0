"""A short run on the bundled digits, and a method that lets us watch it."""

import os
import signal
from pathlib import Path
from typing import Any

from torch import Tensor

import clbench
from clbench.methods.slow_learner import SlowLearner

BENCHMARK = clbench.Benchmark(
    name="gpu-check",
    dataset="digits",
    tasks=2,
    train_per_class=32,
    test_per_class=10,
    input={"image_size": 16, "min_crop_area": 0.8},
    seeds=(1993,),
    backbone="tiny-vit",
    tried_on=("tiny-vit",),
    recipe={"epochs": 2, "batch_size": 16, "backbone_lr": 1e-3, "head_lr": 1e-2, "momentum": 0.5},
)
losses: list[Tensor] = []


class Watched(SlowLearner):
    def loss(self, batch: clbench.Batch) -> Tensor:
        if os.environ.get("KILL_AT_STEP") == str(len(losses)):
            os.kill(os.getpid(), signal.SIGKILL)
        loss = super().loss(batch)
        losses.append(loss.detach())
        return loss


def run(device: str, out: Path, **options: Any) -> clbench.Report:
    losses.clear()
    report = clbench.run(Watched, benchmark=BENCHMARK, device=device, out=out, reference=False, **options)
    if report.failed:
        raise SystemExit(report.failed[0].error)
    return report
