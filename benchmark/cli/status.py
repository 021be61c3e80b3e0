"""`clbench status`."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

import clbench
from clbench.cli.output import print_table


def status(
    folder: Annotated[Path, typer.Argument(help="The --out of a run.")] = Path("runs"),
    as_json: Annotated[bool, typer.Option("--json", help="An array of objects, one for each run.")] = False,
) -> None:
    """Show each planned run as done, running, interrupted, failed or waiting."""
    runs = clbench.status(folder)
    if as_json:
        print(json.dumps([run.model_dump() for run in runs], indent=1))
        return
    rows = (
        [
            run.benchmark,
            run.backbone,
            run.method,
            str(run.seed),
            run.state,
            "" if run.score is None else f"{run.score:.1f}",
        ]
        for run in runs
    )
    print_table(["Benchmark", "Backbone", "Method", "Seed", "State", "Accuracy"], rows, numbers=["Accuracy"])
    for run in runs:
        if run.error:
            print(f"Failed: {run.method} on {run.benchmark}, seed {run.seed}. {run.error}")
    print(", ".join(f"{count} {state}" for state, count in Counter(run.state for run in runs).items()) + ".")
