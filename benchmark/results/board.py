"""The runs that commands have planned in a folder, who holds them, and how each stands."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from clbench.errors import InputError
from clbench.files import fingerprint, write_text
from clbench.results.schema import Record
from clbench.results.store import CHECKPOINTS_FOLDER, RESULT_FILE, read_result

_LOCKS, _PLANS = ".locks", ".plans"

State = Literal["done", "running", "interrupted", "failed", "waiting"]

log = logging.getLogger(__name__)


class Cell(Record):
    id: str
    benchmark: str
    backbone: str
    method: str
    """With its changed settings, its budget, or what it probes."""
    seed: int
    folder: str
    """Relative to the folder of results."""
    state: State = "waiting"
    score: float | None = None
    error: str | None = None


_CELLS = TypeAdapter(list[Cell])


def try_to_lock(out: Path, run_id: str, held: ExitStack) -> bool:
    """The system frees a lock when its process dies, so a kill leaves no stale one."""
    (out / _LOCKS).mkdir(parents=True, exist_ok=True)
    try:
        held.enter_context(FileLock(out / _LOCKS / f"{run_id}.lock").acquire(blocking=False))
    except Timeout:
        return False
    return True


def record_plan(out: Path, cells: Sequence[Cell]) -> None:
    name = fingerprint(sorted(cell.id for cell in cells))[:16]
    write_text(out / _PLANS / f"{name}.json", _CELLS.dump_json(list(cells), exclude_defaults=True).decode())


def read_board(out: Path) -> list[Cell]:
    cells: dict[str, Cell] = {}
    for path in sorted((out / _PLANS).glob("*.json"), key=lambda path: path.stat().st_mtime_ns):
        try:
            cells |= {cell.id: cell for cell in _CELLS.validate_json(path.read_bytes())}
        except (OSError, ValidationError):
            log.warning("%s is damaged, so its runs are not shown. Repeating their command mends it.", path)
    return [_as_it_stands(cell, out) for cell in cells.values()]


def _as_it_stands(cell: Cell, out: Path) -> Cell:
    folder = out / cell.folder
    # In this order, a run that ends meanwhile shows as running or as done, never as interrupted.
    running, begun = _is_held(out, cell.id), (folder / CHECKPOINTS_FOLDER).exists()
    with suppress(InputError):
        result = read_result(folder / RESULT_FILE)
        if result.status == "complete":
            return cell.model_copy(update={"state": "done", "score": result.score})
        if not running:
            return cell.model_copy(update={"state": "failed", "error": result.error})
    return cell.model_copy(update={"state": "running" if running else "interrupted" if begun else "waiting"})


def _is_held(out: Path, run_id: str) -> bool:
    if not (out / _LOCKS / f"{run_id}.lock").exists():
        return False
    # Someone else's folder may be readable but not lockable.
    with suppress(OSError), ExitStack() as held:
        return not try_to_lock(out, run_id, held)
    return False
