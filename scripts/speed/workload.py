"""What is timed: `lite`, or a benchmark on generated JPEGs."""

import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image

CLASSES, TASKS = 20, 4


def write_jpegs(folder: Path, classes: list[str], per_class: int, side: int, seed: int = 0) -> None:
    """Smooth noise, which compresses about as well as a photo."""
    random = np.random.default_rng(seed)
    for name in classes:
        (folder / name).mkdir(parents=True)
        for number in range(per_class):
            noise = random.integers(256, size=(side // 8, side // 6, 3), dtype=np.uint8)
            image = Image.fromarray(noise).resize((side * 4 // 3, side), Image.Resampling.BICUBIC)
            image.save(folder / name / f"{name}_{number}.JPEG", quality=90)


def benchmark_for(options: Namespace, folder: Path) -> str:
    if options.data_root:
        return "cifar100-lite-cil-10"
    classes, side = [f"class{label}" for label in range(CLASSES)], options.image_size * 3 // 2
    write_jpegs(folder / "images" / "train", classes, options.per_class, side)
    write_jpegs(folder / "images" / "test", classes, max(1, options.per_class // 5), side, seed=1)
    (folder / "generated.toml").write_text(
        f'dataset = "images"\ntasks = {TASKS}\nbackbone = "{options.backbone}"\n'
        f'tried_on = ["{options.backbone}"]\ninput = {{ image_size = {options.image_size} }}\n'
        f"recipe = {{ epochs = {options.epochs}, batch_size = {options.batch_size}, backbone_lr = 1e-6, "
        "head_lr = 1e-4 }\n"
    )
    return str(folder / "generated.toml")


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    work()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start
