"""`clbench.status`."""

from pathlib import Path

from clbench.errors import InputError
from clbench.results.board import Cell, read_board


def status(folder: str | Path = "runs") -> list[Cell]:
    """Every run that a command has planned in `folder`, with how it stands now."""
    cells = read_board(Path(folder).expanduser())
    if not cells:
        raise InputError(f"No run has been started in {folder}. Give the --out of a `clbench run`.")
    return cells
