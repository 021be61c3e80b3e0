"""A run's log: a JSON object a line, and on request the same figures for TensorBoard."""

import json
from contextlib import suppress
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from clbench.errors import InputError
from clbench.learning import distributed

LOG_FILE = "log.jsonl"
TENSORBOARD_FOLDER = "tensorboard"


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise InputError("--tensorboard needs the package of that name: pip install tensorboard.")


class Journal:
    """Without a folder it writes nothing. A resumed run appends, so repeated steps appear twice."""

    def __init__(self, folder: Path | None = None, *, tensorboard: bool = False) -> None:
        self._path = folder / LOG_FILE if folder and distributed.is_main() else None
        self._board: Any = None
        self.trial: int | None = None
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            # A kill can leave half a line.
            with suppress(OSError), self._path.open("rb+") as file:
                file.truncate(file.read().rfind(b"\n") + 1)
        if self._path and tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(self._path.with_name(TENSORBOARD_FOLDER))

    def write(self, event: str, **values: Any) -> None:
        if self._path is None:
            return
        trial = {} if self.trial is None else {"trial": self.trial}
        line = {"time": datetime.now(UTC).isoformat(timespec="seconds"), "event": event, **trial, **values}
        # A log is not worth failing a run for.
        with suppress(OSError), self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def figures(self, event: str, task: int, step: int, **figures: float) -> None:
        self.write(event, task=task, step=step, **figures)
        for name, value in figures.items() if self._board else ():
            self._board.add_scalar(name + ("" if self.trial is None else f"/trial {self.trial}"), value, step)

    def close(self) -> None:
        if self._board:
            self._board.close()
