"""Carries out jobs: skips the finished, shares the rest with other processes, and records each outcome."""

import errno
import logging
import time
import traceback
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from clbench.errors import DivergedError, RunError
from clbench.files import cache_dir, write_text
from clbench.learning import world
from clbench.learning.checkpoints import Checkpoints, SnapshotPolicy, drop_unless_kept
from clbench.learning.journal import Journal
from clbench.learning.randomness import globals_restored
from clbench.results.board import try_to_lock
from clbench.results.schema import Checks, Cost, Result, TuningLog
from clbench.results.store import RESULT_FILE, write_result
from clbench.results.tuning import TUNING_FOLDER, logs_behind, logs_in
from clbench.runner.advice import advise_on_memory
from clbench.runner.environment import describe_environment, now, reset_peak_memory
from clbench.runner.hardware import tuned_for
from clbench.runner.incremental import IncrementalRun
from clbench.runner.job import Job
from clbench.runner.method_registry import built_in_folder
from clbench.runner.pretraining_jobs import StageJob
from clbench.runner.pretraining_run import StageRun
from clbench.runner.sweep import SweptRun

TRACEBACK_FILE = "traceback.txt"
SECONDS_BETWEEN_TRIES = 0.5
_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Executor:
    device: torch.device
    command: str
    snapshots: SnapshotPolicy
    tuning_logs: Sequence[TuningLog] = ()
    tensorboard: bool = False
    since: str = field(default_factory=now)
    """A run that has failed since then is not tried again: another process of this command has just tried."""

    def run_all(self, jobs: Sequence[Job]) -> list[Result]:
        """Jobs that other processes hold are left until last, and then waited for.

        A job comes after the one it requires, and has no result if that one failed.
        """
        results: dict[str, Result] = {}
        waiting, announced = dict(enumerate(jobs, 1)), False
        while waiting:
            blocked: dict[int, Job] = {}
            blocked_ids: set[str] = set()
            for number, job in waiting.items():
                required = job.requires and results.get(job.requires.id)
                if job.requires is None or (required and required.status == "complete"):
                    if result := results.get(job.id) or self._attempt(
                        job, f"[{number}/{len(jobs)}] {job.title}"
                    ):
                        results[job.id] = result
                        continue
                elif job.requires.id not in blocked_ids:
                    continue
                blocked[number] = job
                blocked_ids.add(job.id)
            if len(blocked) == len(waiting):
                if not announced:
                    log.info("%s: waiting for another process", next(iter(blocked.values())).title)
                time.sleep(SECONDS_BETWEEN_TRIES)
            waiting, announced = blocked, len(blocked) == len(waiting)
        return [results[job.id] for job in jobs if job.id in results]

    def _attempt(self, job: Job, heading: str) -> Result | None:
        """None if another command holds the job."""
        with ExitStack() as held:
            locks = [job.shared_training.name, job.id] if job.shared_training else [job.id]
            if not world.agreed(world.leads() and all(try_to_lock(job.out, name, held) for name in locks)):
                return None
            stored = world.agreed(world.leads() and (self._finished(job) or job.failed_since(self.since)))
            log.info("%s: %s", heading, "failed" if stored and stored.error else _STATES[job.state()])
            result = stored or self._run(job)
            if result.status == "complete" and world.leads():
                drop_unless_kept(job.checkpoint_folder)
            return result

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
        with (
            closing(Journal(job.folder, tensorboard=self.tensorboard)) as journal,
            globals_restored(),
            tuned_for(self.device, job.setup.execution),
        ):
            journal.write("start", command=self.command, device=str(self.device))
            if world.leads() and job.failed_since(""):
                # If this attempt is interrupted, the old failure must not stand for it.
                (job.folder / RESULT_FILE).unlink(missing_ok=True)
            run = start(job, self.device, checkpoints, cache_dir() / "features", journal)
            if job.shared_training:
                run.share_training(job.shared_training)
            result = self._outcome(run)
            journal.write(result.status, seconds=result.cost.seconds, error=result.error)
        return world.agreed(result)

    def _outcome(self, run: IncrementalRun) -> Result:
        job = run.job
        try:
            checks = Checks(batch_independent=run.run())
        except Exception as error:
            if isinstance(error, OSError) and error.errno in _DISK_IS_FULL:
                raise
            # Only divergence is sure to reach all processes. The others would wait for this one for ever.
            if world.size() > 1 and not isinstance(error, DivergedError):
                raise RunError(f"{job.title} failed. {self._record_failure(run, error).error}") from None
            return self._record_failure(run, error)
        if not checks.batch_independent:
            log.warning(
                "%s predicts differently for an image alone and in a batch, so it is not ranked. "
                "`clbench check` says more.",
                job.method.name,
            )
        result = self._result(run, checks, None)
        if world.leads():
            run.write_outputs()
            write_result(job.folder, result)
            (job.folder / TRACEBACK_FILE).unlink(missing_ok=True)
        return result

    def _record_failure(self, run: IncrementalRun, error: Exception) -> Result:
        job = run.job
        advise_on_memory(error, job.setup.execution.micro_batch or getattr(job.config, "batch_size", 64))
        result = self._result(run, None, job.method.explain(error))
        if not world.leads():
            return result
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
                phases={name: round(seconds, 2) for name, seconds in run.meter.phases.items()},
                **{name: round(value) for name, value in asdict(counts).items()},
            ),
            checks=checks,
            changed_settings=job.changed_settings,
            notes=[str(note) for note in run.method.notes],
            tuning=logs_behind(identity.method, identity.config, self.tuning_logs),
            environment=describe_environment(self.device, self.command, run.method.backbone.arithmetic),
        )


_STATES = {"done": "already done", "to run": "starting", "to resume": "resuming", "to retry": "trying again"}


def start(
    job: Job,
    device: torch.device,
    checkpoints: Checkpoints,
    feature_folder: Path,
    journal: Journal | None = None,
) -> IncrementalRun:
    kind = StageRun if isinstance(job, StageJob) else SweptRun if job.configuration.sweep else IncrementalRun
    return kind(job, device, checkpoints, feature_folder, journal)


def known_tuning_logs(out: Path) -> list[TuningLog]:
    """The user's searches, and those behind the built-in methods' defaults."""
    return logs_in(out / TUNING_FOLDER) + logs_in(built_in_folder() / TUNING_FOLDER)
