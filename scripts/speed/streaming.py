"""The peak memory of a streamed run, and of one with ten times the images."""

import subprocess
import sys
from argparse import Namespace
from pathlib import Path

from workload import write_jpegs

import clbench
from clbench.data.locate import source_of

SIDE = 256
PER_CLASS = (2, 20)


def measure(_: Namespace, folder: Path) -> None:
    """Always on the CPU, where the pixels would pile up."""
    classes, peaks = list(source_of("imagenet").classes.names), []
    for per_class in PER_CLASS:
        root, out = folder / f"data-{per_class}", folder / f"runs-{per_class}"
        write_jpegs(root / "imagenet" / "train", classes, per_class, SIDE)
        write_jpegs(root / "imagenet" / "val", classes, 1, SIDE, seed=1)
        command = [
            sys.executable,
            "-m",
            "clbench",
            "run",
            "--method",
            "retrain",
            "--benchmark",
            "imagenet-100-900",
        ]
        command += [
            "--backbone",
            "tiny-resnet",
            "--seeds",
            "1993",
            "--set",
            "batch_size=32",
            "--device",
            "cpu",
        ]
        command += ["--override", f"budgets={per_class * len(classes)}", "--override", "probes=[]"]
        subprocess.run([*command, "--data-root", root, "--out", out], check=True, capture_output=True)
        peaks.append(clbench.read_result(next(out.rglob("result.json"))).cost.peak_memory_bytes)
    print("One pass over generated JPEGs in ImageNet's layout, at 224 px")
    for per_class, peak in zip(PER_CLASS, peaks, strict=True):
        print(f"{per_class * len(classes):,} images: peak {peak / 1e6:.0f} MB")
    print(f"{peaks[1] / peaks[0]:.2f} times the memory")
