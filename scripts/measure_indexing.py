"""Time and peak memory of indexing a generated ImageNet tree, on the first start and the second.

Usage: python scripts/measure_indexing.py [FILES ...]    (default: 10000 100000; needs Linux or macOS)
"""

import argparse
import io
import os
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from clbench.data.locate import locate_dataset, source_of

CLASSES = source_of("imagenet").classes.names


def write_tree(root: Path, files: int, side: int) -> None:
    """`files` training images and one validation image. A trailing number makes each file differ."""
    jpeg = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)).save(jpeg, "JPEG")
    for split, count in (("train", files), ("val", 1)):
        for wnid in CLASSES[:count]:
            (root / split / wnid).mkdir(parents=True)
        for number in range(count):
            path = root / split / CLASSES[number % len(CLASSES)] / f"{number}.JPEG"
            path.write_bytes(jpeg.getvalue() + str(number).encode())


def start(root: Path) -> str:
    wall, cpu = time.perf_counter(), time.process_time()
    images = locate_dataset("imagenet", root, download=False).load("train", 256)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{len(images):,} | {wall:.2f} | {cpu:.2f} | {peak / 2**20:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=int, default=[10_000, 100_000])
    parser.add_argument("--side", type=int, default=32, help="of the generated images, in pixels")
    arguments = parser.parse_args()
    if min(arguments.files) < len(CLASSES):
        parser.error(f"each tree needs at least {len(CLASSES)} files, one for each class")
    print("| Start | Files | Wall, s | CPU, s | Peak memory, MiB |\n|---|---|---|---|---|")
    for files in arguments.files:
        with TemporaryDirectory() as temporary:
            os.environ["CLBENCH_CACHE"] = str(Path(temporary, "cache"))
            root = Path(temporary, "imagenet")
            write_tree(root, files, arguments.side)
            for label in ("first", "second"):
                # A new process each time, so that it shares neither memory nor imports with the last.
                with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
                    print(f"| {label} | {pool.submit(start, root).result()} |", flush=True)


if __name__ == "__main__":
    main()
