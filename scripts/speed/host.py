"""The host's time to make one batch for a GPU, which must be less than the GPU's time for a step.

Without a GPU the batch goes to torch's `meta` device, by way of a buffer that stands for pinned memory. Only
calls that release 6ca44aa also has are used, so that `--against` can time that release in the same way.
"""

import json
import math
import os
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

import clbench
from clbench.cli.output import print_table
from clbench.learning.task import Task
from clbench.methods.slow_learner import SlowLearner
from clbench.runner.device import choose_device

IMAGES, BATCH, EVALUATION_BATCH = 512, 128, 256
ROUNDS, BATCHES_PER_ROUND = 3, 9
# Width over height: mostly landscape, some upright, a few wide.
ASPECTS, SHARES = (4 / 3, 3 / 2, 1, 3 / 4, 2 / 3, 16 / 9), (0.35, 0.25, 0.1, 0.15, 0.1, 0.05)
INPUTS = {
    "CIFAR-100": ("small", "resized-crop"),
    "ImageNet-R": ("photos", "resized-crop"),
    "CUB and Cars": ("photos", "resize-then-crop"),
}
RELIC_VIEWS = [clbench.View(area=(0.14, 1))] * 4 + [clbench.View(size=0.43, area=(0.05, 0.14))] * 2


def measure(options: Namespace, folder: Path) -> None:
    device = choose_device(options.device)
    where = str(device) if device.type == "cuda" else "meta"
    _write_images(folder)
    columns = {"Copied": ("copied", {}), "Kept on the device": ("kept", {})}
    if options.against:
        columns["Other"] = "as it is", {"PYTHONPATH": str(options.against.resolve())}
    rounds: dict[str, list[dict[str, float]]] = {title: [] for title in columns}
    for _ in range(ROUNDS if options.against else 1):
        for title, (placement, variables) in columns.items():
            command = [sys.executable, __file__, folder, where, placement]
            environment = os.environ | {"OMP_NUM_THREADS": "1"} | variables
            rounds[title].append(json.loads(subprocess.check_output(command, env=environment)))
    rows = []
    for work in rounds["Copied"][0]:
        times = [median(found[work] for found in of_column) for of_column in rounds.values()]
        shares = [f"{ours / times[2]:.2f}" for ours in times[:2]] if options.against else []
        rows.append([work, *(f"{1000 * seconds:.1f}" for seconds in times), *shares])
    titles = [*columns, *["Copied / other", "Kept / other"] * bool(options.against)]
    print(f"Host milliseconds for a batch of {BATCH} generated images at 224 px, on one core, to {where}")
    print_table(["Shaped like", *titles], rows, numbers=titles)


def _write_images(folder: Path) -> None:
    random = np.random.default_rng(0)
    for number, aspect in enumerate(random.choice(ASPECTS, IMAGES + 2, p=SHARES)):
        noise = Image.fromarray(random.integers(256, size=(32, 32, 3), dtype=np.uint8))
        photo = noise.resize((round(300 * max(aspect, 1)), round(300 / min(aspect, 1))))
        for kind, image in (("small", noise), ("photos", photo)):
            place = folder / kind / ("train" if number < IMAGES else "test") / f"class{number % 2}"
            place.mkdir(parents=True, exist_ok=True)
            image.save(place / f"{number}.jpg")


class _LikeCuda(TorchDispatchMode):
    """Does the host's part of a transfer to CUDA, and times the meta kernels, which are slow Python."""

    pinned = torch.empty(0, dtype=torch.uint8)
    """torch reuses its pinned memory, so one buffer stands for all of it."""
    meta_seconds = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            func is torch.ops.aten.empty.memory_format
            and kwargs.get("dtype") == torch.uint8
            and kwargs["device"].type == "cpu"
        ):
            return self._pinned(args[0])
        if (
            func is torch.ops.aten._to_copy.default
            and args[0].is_cpu
            and args[0].dtype == torch.uint8
            and args[0].data_ptr() != self.pinned.data_ptr()
        ):
            self._pinned(args[0].shape).copy_(args[0])
        start = time.perf_counter()
        output = func(*args, **kwargs)
        if isinstance(output, torch.Tensor) and output.is_meta:
            self.meta_seconds += time.perf_counter() - start
        return output

    def _pinned(self, shape: list[int]) -> torch.Tensor:
        if math.prod(shape) > len(self.pinned):
            _LikeCuda.pinned = torch.zeros(2 * math.prod(shape), dtype=torch.uint8)
        return self.pinned[: math.prod(shape)].view(shape)


def _host_seconds(work: Callable[[int], object], device: torch.device) -> float:
    times = []
    for step in range(2 + BATCHES_PER_ROUND):
        clock = _LikeCuda()
        with clock if device.type == "meta" else nullcontext():
            start = time.perf_counter()
            work(step)
            times.append(time.perf_counter() - start - clock.meta_seconds)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    return median(times[2:])


class _Caught(BaseException):
    pass


def _task(data: Path, augmentation: str, device: torch.device) -> Task:
    """The first task of a run, caught on its way to the method."""

    def catch(_: object, task: Task) -> None:
        raise _Caught(task)

    overrides = {"image_size": 224, "augmentation": augmentation, "min_crop_area": 0.08, "train_crop": 0.7467}
    options = {"data": data, "tasks": 1, "backbone": "tiny-resnet", "seeds": 1993, "reference": False}
    with (
        patch.object(SlowLearner, "learn", catch),
        patch("clbench.runner.plan.choose_device", lambda _: device),
        patch("clbench.runner.outputs.describe_environment"),
    ):
        try:
            clbench.run("slow-learner", overrides=overrides, out=data.parent / "runs", **options)
        except _Caught as caught:
            (task,) = caught.args
    # Release 6ca44aa calls it `_lesson`.
    (vars(task).get("_context") or task._lesson).closed = False
    return task


def _time_all(folder: Path, device: torch.device) -> dict[str, float]:
    def batch(task: Task, step: int, size: int = BATCH, *, augment: bool = True) -> clbench.Batch:
        return task._batch(np.random.default_rng(step).permutation(IMAGES)[:size], (step,), augment=augment)

    tasks = {
        name: _task(folder / kind, augmentation, device) for name, (kind, augmentation) in INPUTS.items()
    }
    photos, memory = tasks["ImageNet-R"], clbench.Memory(IMAGES)
    memory.add(photos, range(IMAGES))
    ready = batch(photos, 0)
    works: dict[str, Callable[[int], object]] = {
        **{name: lambda step, task=task: batch(task, step) for name, task in tasks.items()},
        f"Evaluation of {EVALUATION_BATCH} photos": lambda step: batch(
            photos, step, EVALUATION_BATCH, augment=False
        ),
        "ReLICv2's six views": lambda step: [
            ready.view(view, f"{step} {at}") for at, view in enumerate(RELIC_VIEWS)
        ],
        "A replay batch": lambda step: memory.sample(ready, BATCH, str(step)),
    }
    return {name: _host_seconds(work, device) for name, work in works.items()}


if __name__ == "__main__":
    place, name, placement = sys.argv[1:]
    if placement != "as it is":
        from clbench.learning import feeding as device_images

        device_images.room_for_images = lambda _: 2**40 if placement == "kept" else 0
    print(json.dumps(_time_all(Path(place), torch.device(name))))
