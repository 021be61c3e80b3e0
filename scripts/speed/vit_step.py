"""One training step and one evaluation batch of ViT-B/16, within real runs.

Each is timed in a process of its own, so that `--against` can time another version of clbench in turns.
"""

import json
import os
import subprocess
import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from workload import seconds_of, write_jpegs

import clbench
from clbench.cli.output import print_table
from clbench.learning.fit import Stepper

METHODS = ("slow-learner", "sd-lora", "l2p")
ROUNDS, WARM_STEPS, TIMED_STEPS = 3, 2, 2


def measure(options: Namespace, folder: Path) -> None:
    write_jpegs(folder / "images", ["a", "b"], 2 * options.batch_size, 256)
    versions = {"This": {}} | (
        {"Other": {"PYTHONPATH": str(options.against.resolve())}} if options.against else {}
    )
    rows = []
    for method in METHODS:
        found: dict[str, list[dict[str, list[float]]]] = {name: [] for name in versions}
        for turn in range(ROUNDS):
            for name, variables in versions.items():
                given = [
                    method,
                    folder,
                    f"{name}-{turn}",
                    options.batch_size,
                    options.device or "auto",
                    options.precision,
                ]
                output = subprocess.check_output(
                    [sys.executable, __file__, *map(str, given)], env=os.environ | variables
                )
                found[name].append(json.loads(output))
        for work in found["This"][0]:
            seconds, flops = (
                [median(each[work][at] for each in turns) for turns in found.values()] for at in (0, 1)
            )
            shares = [f"{ours / other:.3f}" for ours, other in (seconds, flops)] if options.against else []
            rows.append([f"{method}, {work}", f"{seconds[0]:.2f}", f"{flops[0] / 1e9:.1f}", *shares])
    columns = ["Seconds", "GFLOPs an image"]
    if options.against:
        columns += ["Time over the other's", "FLOPs over the other's"]
    print(f"ViT-B/16 at 224 px, {options.batch_size} images, the median of {ROUNDS}")
    print_table(["Work", *columns], rows, numbers=columns)


class _Timed(BaseException):
    """Ends the run. As an Exception, it would be recorded as a failure."""


def _time(method: str, folder: str, out: str, batch_size: str, device: str, precision: str) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    steps, step = [], Stepper.step

    def timed(stepper: Stepper, loss: Any, parts: Any, rate: Any, **options: Any) -> torch.Tensor:
        images, losses = parts[0].images, []
        steps.append(
            seconds_of(lambda: losses.append(step(stepper, loss, parts, rate, **options)), images.device)
        )
        if len(steps) < WARM_STEPS + TIMED_STEPS:
            return losses[0]
        figures["training step"] = min(steps[WARM_STEPS:]), rate.per_image
        network, meter = stepper.context.method.eval(), stepper.context.meter
        with torch.no_grad():
            with meter.charged(len(images), rate, measure=True):
                network(images)
            seconds = min(seconds_of(lambda: network(images), images.device) for _ in range(TIMED_STEPS))
        figures["evaluation batch"] = seconds, rate.per_image
        raise _Timed

    with patch.object(Stepper, "step", timed), suppress(_Timed):
        clbench.run(
            method,
            data=Path(folder, "images"),
            tasks=1,
            backbone="vit_base_patch16_224.random",
            settings={"batch_size": batch_size, "epochs": 2},
            seeds=1993,
            reference=False,
            device=device,
            precision=precision,
            compile="off",
            snapshot_seconds=3600,
            out=Path(folder, out),
        )
    return figures


if __name__ == "__main__":
    sys.stderr = Path(sys.argv[2], "log").open("a")  # noqa: SIM115
    print(json.dumps(_time(*sys.argv[1:])))
