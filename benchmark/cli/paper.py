"""`clbench table` and `clbench figure`."""

from pathlib import Path
from typing import Annotated

import typer

import clbench
from clbench.cli.leaderboard import Folders, finish, require_file
from clbench.files import write_text

Only = Annotated[list[str] | None, typer.Option(metavar="NAME[,...]", help="Show only these.")]

_COSTS = "flops, seconds, added_bytes, prediction_flops or memory_images"


def table(
    folders: Folders = None,
    suite: Only = None,
    benchmark: Only = None,
    backbone: Only = None,
    method: Only = None,
    columns: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[,...]",
            help="last_acc, inc_acc, avg_acc, learning_acc, forgetting, forgetting_from_best, relative, "
            f"{_COSTS}.",
        ),
    ] = None,
    format: Annotated[
        str | None, typer.Option(metavar="latex|markdown|csv", help="Default: as --out ends, or latex.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Write it to this file.")] = None,
) -> None:
    """Print results as a paper's table: mean ± standard deviation, the best in bold, and a caption."""
    format = format or {".md": "markdown", ".csv": "csv"}.get(out.suffix.lower() if out else "", "latex")
    arguments = dict(locals())
    require_file(arguments.pop("out"))
    export = clbench.table(**arguments)
    if out:
        write_text(out, export.for_file(format))
    else:
        print(export.text, end="")
    finish(export.problems)


def figure(
    folders: Folders = None,
    kind: Annotated[
        str,
        typer.Option(
            metavar="curves|matrix|cost", help="Accuracy over tasks, on each task, or against cost."
        ),
    ] = "curves",
    cost: Annotated[str | None, typer.Option(metavar="NAME", help=f"{_COSTS}. Default: flops.")] = None,
    suite: Only = None,
    benchmark: Only = None,
    backbone: Only = None,
    method: Only = None,
    out: Annotated[Path, typer.Option(help="A .pdf, .svg or .png file.")] = Path("figure.pdf"),
) -> None:
    """Draw results as a figure for a paper."""
    drawing = clbench.figure(**locals())
    print(f"Figure: {drawing.path}")
    finish(drawing.problems)
