"""`ncm` on a second seed, which finds the first one's features in the cache."""

from argparse import Namespace
from pathlib import Path

from workload import benchmark_for

import clbench
from clbench.progress import quiet


def measure(options: Namespace, folder: Path) -> None:
    with quiet():
        report = clbench.run(
            "ncm",
            benchmark=benchmark_for(options, folder),
            seeds=[1993, 1996],
            data_root=options.data_root or folder,
            out=folder / "runs",
            device=options.device,
            precision=options.precision,
            reference=False,
        )
    first, second = (result.cost.seconds - result.cost.phases["start"] for result in report.results)
    building = report.results[1].cost.phases["start"]
    print(f"ncm on {report.results[0].benchmark}, without start-up (building the network: {building:.2f} s)")
    print(f"First seed {first:.2f} s, second {second:.2f} s: {first / second:.1f} times faster")
