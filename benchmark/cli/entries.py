"""`clbench submit` and `clbench verify`."""

import json
from datetime import date
from pathlib import Path
from typing import Annotated

import typer

import clbench
from clbench.cli import options


def submit(
    folder: Annotated[Path, typer.Argument(help="The --out of your runs.")],
    name: Annotated[str, typer.Option(help="The entry's name, and its folder's.")],
    to: Annotated[Path, typer.Option(help="The folder of entries.")] = Path("submissions"),
    authors: Annotated[list[str] | None, typer.Option("--author", help="Repeat it for each.")] = None,
    licence: Annotated[
        str, typer.Option("--licence", "--license", help="Of the entry's files, such as MIT.")
    ] = "",
    paper: Annotated[str, typer.Option(metavar="URL", help="Where the method is described.")] = "",
    code: Annotated[str, typer.Option(metavar="URL", help="Where its code lives.")] = "",
    description: Annotated[str, typer.Option(help="How it works, in a paragraph for the leaderboard.")] = "",
    title: Annotated[str, typer.Option(help="The method's proper name, for its card.")] = "",
    year: Annotated[int | None, typer.Option(help="When it was published.")] = None,
    stores: Annotated[str, typer.Option(help="What it keeps from task to task.")] = "",
    published: Annotated[str, typer.Option(help="Its published figures, with their benchmarks.")] = "",
    agreement: Annotated[str, typer.Option(help="How it was checked against its authors' code.")] = "",
    method: Annotated[
        list[str] | None, typer.Option(metavar="NAME|FILE[,...]", help="Pack only these.")
    ] = None,
    benchmark: Annotated[
        list[str] | None, typer.Option(metavar="NAME[,...]", help="Pack only these.")
    ] = None,
    own_data: Annotated[
        bool, typer.Option("--own-data", help="Also pack runs on your own images, with their class names.")
    ] = False,
) -> None:
    """Pack results, predictions, metadata and the plug-in as an entry, ready for a pull request."""
    authors = authors or []
    entry = clbench.submit(**locals())
    print(f"Packed and verified: {entry}")


def verify(
    path: Annotated[Path, typer.Argument(help="An entry, or a folder of entries.")],
    rerun: Annotated[
        bool, typer.Option("--rerun", help="Train again and compare. Runs the entry's code.")
    ] = False,
    tolerance: Annotated[
        float, typer.Option(help="The points of accuracy that a rerun may differ by.")
    ] = 2.0,
    data_root: options.DataRoot = None,
    device: options.Device = None,
    out: Annotated[Path | None, typer.Option(help="Keep the rerun here, so that it can be resumed.")] = None,
) -> None:
    """Check entries, and recompute every score from its predictions."""
    entries = clbench.verify(**locals())
    for entry in entries:
        outcome = (
            f"{len(entry.results)} runs {'rerun' if rerun else 'rescored'}" if entry.passed else "FAILED"
        )
        print(
            f"{entry.name}: {outcome}", *(f"  {line}" for line in [*entry.problems, *entry.remarks]), sep="\n"
        )
        if rerun and entry.passed and entry.manifest:
            print("  A maintainer marks it as rerun with this line in reruns.toml, beside the entries:")
            print(
                f'  {json.dumps(entry.name)} = {{ digest = "{entry.manifest.digest}", on = {date.today()} }}'
            )
    if not all(entry.passed for entry in entries):
        raise typer.Exit(1)
