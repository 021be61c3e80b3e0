"""The working files from which a run resumes."""

import io
import logging
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from clbench.errors import InputError, RunError
from clbench.learning import distributed
from clbench.learning.state import FORMAT_VERSION, load_tree, save_tree

_KEEP_MARK = "keep"
_THREADS_FILE = "threads"
_MAX_STEPS = 2**32  # A larger count is damage.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SnapshotPolicy:
    """`fit` saves its position after this many seconds or steps, whichever comes first."""

    seconds: float = 60
    steps: int | None = None
    keep: bool = False
    """Whether the state after every task outlives the run."""

    def __post_init__(self) -> None:
        if not self.seconds > 0 or (self.steps is not None and self.steps < 1):
            raise InputError("--snapshot-seconds and --snapshot-steps must be above 0.")


class Checkpoints:
    """One file for the state after each task, and one for each call of `fit` in the task under way."""

    def __init__(self, folder: Path, policy: SnapshotPolicy) -> None:
        self.folder = folder
        self.policy = policy
        self._last_save = time.monotonic()
        self._step_file = folder / "steps-taken"
        self.steps_taken = 0
        """Steps of all attempts, the lost ones included."""
        if distributed.is_main():
            folder.mkdir(parents=True, exist_ok=True)
            for leftover in folder.glob(".*"):
                leftover.unlink()
            if policy.keep:
                (folder / _KEEP_MARK).touch()
            self._step_file.touch()
            counted = int.from_bytes(self._step_file.read_bytes()[:8], "big")
            self.steps_taken = counted if counted < _MAX_STEPS else 0

    @property
    def threads(self) -> int | None:
        """Those with which the run began."""
        try:
            return max(1, int((self.folder / _THREADS_FILE).read_bytes()))
        except (OSError, ValueError):
            return None

    def keep_threads(self, count: int) -> None:
        if distributed.is_main():
            (self.folder / _THREADS_FILE).write_text(str(count))

    @contextmanager
    def counting_steps(self) -> Iterator[Callable[[], None]]:
        """The file stays open, because on a shared disk each opening is a trip over the network."""
        with self._step_file.open("r+b", buffering=0) if distributed.is_main() else io.BytesIO() as file:

            def count_step() -> None:
                self.steps_taken += 1
                file.seek(0)
                file.write(self.steps_taken.to_bytes(8, "big"))

            yield count_step

    def snapshot_due(self, step: int) -> bool:
        by_steps = self.policy.steps is not None and step % self.policy.steps == 0
        return by_steps or time.monotonic() - self._last_save >= self.policy.seconds

    def save_fit(self, task: int, call: int, content: dict[str, Any]) -> None:
        self._save(self._fit_path(task, call), content)

    def load_fit(self, task: int, call: int) -> dict[str, Any] | None:
        return load_checkpoint(self._fit_path(task, call))

    def save_task(self, task: int, content: dict[str, Any]) -> None:
        # No process may still be about to read what goes now.
        distributed.barrier()
        if not distributed.is_main():
            return
        self._save(task_checkpoint(self.folder, task), content)
        for path in self.folder.glob(f"task-{task}-fit-*"):
            path.unlink()
        # The one before stays, in case the newest turns out damaged.
        if not (self.folder / _KEEP_MARK).exists():
            task_checkpoint(self.folder, task - 2).unlink(missing_ok=True)

    def load_task(self, task: int) -> dict[str, Any] | None:
        return load_checkpoint(task_checkpoint(self.folder, task))

    def load_latest_task(self, tasks: int) -> dict[str, Any] | None:
        for task in reversed(range(tasks)):
            content = self.load_task(task)
            if content is not None:
                return content
        return None

    def discard_states(self) -> None:
        discard_states(self.folder)

    def _fit_path(self, task: int, call: int) -> Path:
        return self.folder / f"task-{task}-fit-{call}.safetensors"

    def _save(self, path: Path, content: dict[str, Any]) -> None:
        if distributed.is_main():
            save_tree(path, content, FORMAT_VERSION)
        self._last_save = time.monotonic()


def discard_states(folder: Path) -> None:
    distributed.barrier()
    for path in folder.glob("*.safetensors") if distributed.is_main() else ():
        path.unlink()
    distributed.barrier()


def drop_unless_kept(folder: Path) -> None:
    """For a finished run, also one that was killed just before it could clean up."""
    if not (folder / _KEEP_MARK).exists():
        shutil.rmtree(folder, ignore_errors=True)


def task_checkpoint(folder: Path, task: int) -> Path:
    return folder / f"after-task-{task}.safetensors"


def load_checkpoint(path: Path) -> dict[str, Any] | None:
    """None if it is absent or damaged."""
    if not distributed.from_main(path.exists()):
        return None
    if not path.exists():
        raise RunError(f"This process cannot see {path}. Give --out a folder that all nodes share.")
    try:
        return load_tree(path)
    except (SafetensorError, KeyError, ValueError) as error:
        log.warning("The checkpoint %s is damaged (%s), so its work is done again.", path, error)
        return None
