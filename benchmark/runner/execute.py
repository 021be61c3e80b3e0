"""Carries out jobs: skips the finished, shares the rest with other processes, and records each outcome."""

import logging
import traceback
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from clbench.files import cache_dir, write_text
from clbench.learning.checkpoints import Checkpoints, SnapshotPolicy, drop_unless_kept
from clbench.learning.randomness import globals_restored
from clbench.results.schema import Checks, Cost, Result, TuningLog
from clbench.results.store import write_result
from clbench.results.tuning import TUNING_FOLDER, logs_behind, logs_in
from clbench.runner.environment import describe_environment, reset_peak_memory
from clbench.runner.incremental import IncrementalRun
from clbench.runner.job import Job
from clbench.runner.method_registry import built_in_folder
from clbench.runner.pretraining_jobs import StageJob
from clbench.runner.pretraining_run import StageRun
from clbench.runner.sweep import SweptRun

TRACEBACK_FILE = "traceback.txt"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Executor:
    device: torch.device
    command: str
    snapshots: SnapshotPolicy
    tuning_logs: Sequence[TuningLog] = ()

    def run_all(self, jobs: Sequence[Job]) -> list[Result]:
        """A job that another process holds is left until last, and then waited for.

        A job comes after the one it requires, and has no result if that one failed.
        """
        results: dict[str, Result] = {}
        for wait in (False, True):
            for number, job in enumerate(jobs, 1):
                required = job.requires and results.get(job.requires.id)
                if job.id in results or (job.requires and not (required and required.status == "complete")):
                    continue
                heading = f"[{number}/{len(jobs)}] {job.title}"
                if wait:
                    log.info("%s: waiting for another process", heading)
                lock = job_lock(job)
                try:
                    lock.acquire(blocking=wait)
                except Timeout:
                    continue
                try:
                    log.info("%s: %s", heading, _STATES[job.state()])
                    results[job.id] = self._finished(job) or self._run(job)
                    if results[job.id].status == "complete":
                        drop_unless_kept(job.checkpoint_folder)
                finally:
                    lock.release()
        return [results[job.id] for job in jobs if job.id in results]

    def _finished(self, job: Job) -> Result | None:
        """The stored result, with any search that has since confirmed its settings."""
        result = job.finished()
        if result is not None:
            logs = logs_behind(result.method, result.config, self.tuning_logs)
            if later := [tuning for tuning in logs if tuning not in result.tuning]:
                result = result.model_copy(update={"tuning": result.tuning + later})
                write_result(job.folder, result)
        return result

    def _run(self, job: Job) -> Result:
        reset_peak_memory(self.device)
        checkpoints = Checkpoints(job.checkpoint_folder, self.snapshots)
        with globals_restored():
            run = start(job, self.device, checkpoints, cache_dir() / "features")
            try:
                checks = Checks(batch_independent=run.run())
            except Exception as error:
                return self._record_failure(run, error)
        if not checks.batch_independent:
            log.warning(
                "%s predicts differently for an image alone and in a batch, so it is not ranked. "
                "`clbench check` says more.",
                job.method.name,
            )
        result = self._result(run, checks, None)
        run.write_outputs()
        write_result(job.folder, result)
        (job.folder / TRACEBACK_FILE).unlink(missing_ok=True)
        return result

    def _record_failure(self, run: IncrementalRun, error: Exception) -> Result:
        job = run.job
        result = self._result(run, None, job.method.explain(error))
        log.error("%s failed. %s\n  Details: %s", job.title, result.error, job.folder / TRACEBACK_FILE)
        write_text(job.folder / TRACEBACK_FILE, "".join(traceback.format_exception(error)))
        write_result(job.folder, result)
        return result

    def _result(self, run: IncrementalRun, checks: Checks | None, error: str | None) -> Result:
        job, identity, counts = run.job, run.job.identity, run.meter.counts
        return Result(
            **dict(identity),
            id=job.id,
            status="complete" if error is None else "failed",
            error=error,
            **run.scores(complete=error is None),
            cost=Cost(
                seconds=round(run.meter.seconds, 2),
                repeated_steps=max(0, run.steps_taken - counts.steps),
                **{name: round(value) for name, value in asdict(counts).items()},
            ),
            checks=checks,
            changed_settings=job.changed_settings,
            notes=[str(note) for note in run.method.notes],
            tuning=logs_behind(identity.method, identity.config, self.tuning_logs),
            environment=describe_environment(self.device, self.command),
        )


_STATES = {"done": "already done", "to run": "starting", "to resume": "resuming", "to retry": "trying again"}


def start(job: Job, device: torch.device, checkpoints: Checkpoints, feature_folder: Path) -> IncrementalRun:
    kind = StageRun if isinstance(job, StageJob) else SweptRun if job.configuration.sweep else IncrementalRun
    return kind(job, device, checkpoints, feature_folder)


def known_tuning_logs(out: Path) -> list[TuningLog]:
    """The user's searches, and those behind the built-in methods' defaults."""
    return logs_in(out / TUNING_FOLDER) + logs_in(built_in_folder() / TUNING_FOLDER)


def job_lock(job: Job) -> FileLock:
    """The system frees it when its process dies, so a kill leaves no stale lock."""
    folder = job.out / ".locks"
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / f"{job.id}.lock")
