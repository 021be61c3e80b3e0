"""`clbench leaderboard`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

import clbench

log = logging.getLogger(__name__)


def leaderboard(
    folders: Annotated[list[Path] | None, typer.Argument(help="Folders of results. Default: runs.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="The site's folder. Default: site in the first folder.")
    ] = None,
) -> None:
    """Render results as a leaderboard page."""
    site = clbench.build_leaderboard(folders or "runs", out=out)
    for problem in site.problems:
        log.error("Left off the leaderboard: %s", problem)
    print(f"Leaderboard: {site.page}")
    if site.problems:
        raise typer.Exit(1)
