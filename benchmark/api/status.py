"""`clbench.status`."""

from pathlib import Path

from clbench.errors import InputError
from clbench.results.status import RunStatus, read_statuses


def status(folder: str | Path = "runs") -> list[RunStatus]:
    """Every run that a command has planned in `folder`, with how it stands now."""
    runs = read_statuses(Path(folder).expanduser())
    if not runs:
        raise InputError(f"No run has been started in {folder}. Give the --out of a `clbench run`.")
    return runs
