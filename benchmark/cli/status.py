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
    cells = clbench.status(folder)
    if as_json:
        print(json.dumps([cell.model_dump() for cell in cells], indent=1))
        return
    rows = (
        [
            cell.benchmark,
            cell.backbone,
            cell.method,
            str(cell.seed),
            cell.state,
            "" if cell.score is None else f"{cell.score:.1f}",
        ]
        for cell in cells
    )
    print_table(["Benchmark", "Backbone", "Method", "Seed", "State", "Accuracy"], rows, numbers=["Accuracy"])
    for cell in cells:
        if cell.error:
            print(f"Failed: {cell.method} on {cell.benchmark}, seed {cell.seed}. {cell.error}")
    print(
        ", ".join(f"{count} {state}" for state, count in Counter(cell.state for cell in cells).items()) + "."
    )
