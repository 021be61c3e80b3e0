"""One SLCA run beside its floor and a plain loop."""

import subprocess
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path
from statistics import median

from floor import measure_floor
from plain_loop import PlainLoop
from workload import benchmark_for, seconds_of

import clbench
from clbench.cli.output import print_table
from clbench.protocol.settings import Execution
from clbench.runner.device import choose_compute_mode, tuned_for
from clbench.runner.plan import plan_runs
from clbench.runner.request import RunRequest

SEED = 1993
PHASES = {
    "data": "Data",
    "compiling": "Compiling",
    "training": "Training",
    "passes": "Class features",
    "method": "Alignment",
    "evaluation": "Evaluation",
    "saving": "Saving",
}


def measure(options: Namespace, folder: Path) -> None:
    ratios = [_measure_once(options, folder / str(number)) for number in range(options.repeats)]
    if len(ratios) > 1:
        each = ", ".join(f"{ratio:.3f}" for ratio in ratios)
        print(f"Over the floor, the median of {each}: {median(ratios):.3f}")


def _measure_once(options: Namespace, folder: Path) -> float:
    benchmark, root = benchmark_for(options, folder), options.data_root or folder
    execution = Execution(precision=options.precision, compile=options.compile)
    places = {"benchmark": benchmark, "data_root": root, "out": folder, "device": options.device}
    plan = plan_runs(RunRequest("slca", seeds=SEED, reference=False, **places))
    # Decodes the images, so that the timed command finds the data cache warm.
    job, device = plan.load(plan.specs[0]), plan.device
    spec = job.spec

    command = [sys.executable, "-m", "clbench", "run", "--method", "slca", "--benchmark", benchmark]
    command += [
        "--seeds",
        str(SEED),
        "--no-reference",
        "--data-root",
        str(root),
        "--out",
        str(folder / "runs"),
    ]
    command += ["--device", str(device), "--precision", options.precision, "--compile", options.compile]
    whole = seconds_of(partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL), device)
    result = clbench.read_result(next((folder / "runs").rglob("result.json")))
    cost, where = result.cost, result.environment

    compute_mode = choose_compute_mode(execution, device, spec.build(None)[0].backbone, cost.train_images)
    with tuned_for(device, execution):
        floor = measure_floor(spec, device, compute_mode, cost.train_images, cost.inference_images)
    of_features = len(job.stream.train) / cost.inference_images
    columns = {
        "clbench": {name: cost.phases.get(name, 0.0) for name in PHASES},
        "Floor": {
            "training": floor.training,
            "passes": floor.inference * of_features,
            "evaluation": floor.inference * (1 - of_features),
        },
    }
    if not options.skip_plain:
        columns["Plain loop"] = PlainLoop(job, device).run(folder)
    totals = {name: sum(phases.values()) for name, phases in columns.items()}
    rest, totals["clbench"] = whole - totals["clbench"], whole

    print(f"slca on {result.benchmark}, {result.backbone} at {result.input['image_size']} px")
    print(f"{where.hardware}, {where.threads} threads, {where.precision}{', compiled' * where.compiled}")
    print(f"Last-Acc {result.score:.1f}")
    print(f"{cost.train_images:,} training and {cost.inference_images:,} inference images")
    print(f"Floor: {floor.layouts}")
    rows = [
        [title, *(f"{phases[name]:.1f}" if name in phases else "" for phases in columns.values())]
        for name, title in PHASES.items()
    ]
    rows.append(["Start-up and page", f"{rest:.1f}"])
    rows.append(["Whole", *(f"{total:.1f}" for total in totals.values())])
    rows.append(["Over the floor", *(f"{total / totals['Floor']:.2f}" for total in totals.values())])
    training = {name: phases["training"] + phases.get("data", 0) for name, phases in columns.items()}
    rows.append(
        ["Training images/s", *(f"{cost.train_images / seconds:.0f}" for seconds in training.values())]
    )
    print_table(["Seconds", *columns], rows, numbers=list(columns))
    return whole / totals["Floor"]
