"""`clbench leaderboard`."""

import logging
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Annotated

import typer

import clbench
from clbench.errors import InputError
from clbench.files import write_text

LOOPBACK, DEFAULT_PORT = "127.0.0.1", 8000
Folders = Annotated[list[Path] | None, typer.Argument(help="Default: runs and submissions.")]

log = logging.getLogger(__name__)


def leaderboard(
    folders: Folders = None,
    out: Annotated[Path | None, typer.Option(help="The site's folder, or an export's file.")] = None,
    format: Annotated[
        str, typer.Option(metavar="html|csv|latex|markdown", help="The site, or one table.")
    ] = "html",
    table: Annotated[
        str | None, typer.Option(metavar="NAME", help="The table to export. Default: all.")
    ] = None,
    serve: Annotated[bool, typer.Option("--serve", help="Serve the site to this machine only.")] = False,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="For --serve; 0 takes a free one.")
    ] = DEFAULT_PORT,
    repository: Annotated[
        str, typer.Option(metavar="URL", help="The code's address, for the site to link to.")
    ] = "",
    own_data: Annotated[
        bool, typer.Option("--own-data", help="Show pictures, file names and paths of your own images.")
    ] = False,
) -> None:
    """Render results as a site, or export a table."""
    if serve if format != "html" else table:
        raise InputError("--serve goes with the site, and --table with --format csv, latex or markdown.")
    if port != DEFAULT_PORT and not serve:
        log.warning("--port is not used without --serve.")
    if format == "html":
        site = clbench.build_leaderboard(folders, out=out, repository=repository, own_data=own_data)
        _report(site.problems)
        print(f"Leaderboard: {site.page}")
        if serve:
            _serve(site.page.parent, port)
        raise typer.Exit(1 if site.problems else 0)
    require_file(out)
    export = clbench.export_table(folders, format=format, table=table or "all")
    if format == "latex":
        log.info("This is the site's table, where ± is a 95% interval. For a paper's, use `clbench table`.")
    if out:
        write_text(out, export.for_file(format))
    else:
        print(export.text, end="")
    finish(export.problems)


def require_file(out: Path | None) -> None:
    if out and out.is_dir():
        raise InputError(f"{out} is a folder, and an export is one file. Give --out a file's name.")


def finish(problems: list[str]) -> None:
    _report(problems)
    raise typer.Exit(1 if problems else 0)


def _report(problems: list[str]) -> None:
    for problem in problems:
        log.error("Left off the leaderboard: %s", problem)


def _serve(folder: Path, port: int) -> None:
    try:
        server = ThreadingHTTPServer(
            (LOOPBACK, port), partial(SimpleHTTPRequestHandler, directory=str(folder))
        )
    except OSError as error:
        raise InputError(f"Cannot serve on port {port}: {error.strerror}. Choose another --port.") from None
    with server, suppress(KeyboardInterrupt):
        print(f"Serving on http://{LOOPBACK}:{server.server_port}/ until Ctrl-C.", flush=True)
        server.serve_forever()
