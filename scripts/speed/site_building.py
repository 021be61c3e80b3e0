"""The time to build a site from 200 results, and from 2,000."""

import shutil
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path

import clbench
from clbench.progress import quiet
from clbench.results.identity import run_id
from clbench.results.store import PREDICTIONS_FILE, write_result

COUNTS = (200, 2000)
SEEDS, BENCHMARKS = (
    (1993, 1996, 1997),
    ("cifar100-cil-10", "imagenet-r-cil-10", "cub200-cil-10", "cars196-cil-10"),
)


def measure(_: Namespace, folder: Path) -> None:
    """Copies of one small run, under as many method names as it takes."""
    with quiet():
        options = {"suite": "demo", "backbone": "tiny-resnet", "overrides": {"tasks": 10}, "device": "cpu"}
        report = clbench.run("ncm", out=folder / "one", reference=False, **options)
    (run,), (source,) = report.results, report.folders
    seconds = []
    for count in COUNTS:
        for number in range(count):
            row, seed = divmod(number, len(SEEDS))
            method, benchmark = divmod(row, len(BENCHMARKS))
            changes = {
                "seed": SEEDS[seed],
                "method": f"method-{method}",
                "benchmark": BENCHMARKS[benchmark],
            }
            copy = run.model_copy(update=changes)
            write_result(folder / str(count) / str(number), copy.model_copy(update={"id": run_id(copy)}))
            shutil.copy(source / PREDICTIONS_FILE, folder / str(count) / str(number))
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "clbench", "leaderboard", folder / str(count)],
            check=True,
            capture_output=True,
        )
        seconds.append(time.perf_counter() - start)
        print(f"A site from {count:,} results: {seconds[-1]:.1f} s")
    print(f"{seconds[1] / seconds[0]:.1f} times as long")
