"""Carries out runs: skips the finished, shares the rest with other processes, and records each outcome."""

import errno
import logging
import time
import traceback
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from signal import SIGTERM

import numpy as np
import torch

from clbench.errors import DivergedError, RunError
from clbench.files import cache_dir, fingerprint, remove_leftovers, write_text
from clbench.interrupts import terminating_on
from clbench.learning import distributed
from clbench.learning.checkpoints import Checkpoints, drop_unless_kept
from clbench.learning.journal import Journal
from clbench.learning.randomness import globals_restored
from clbench.plugins.inputs import Inputs, read_inputs, watching, write_inputs
from clbench.plugins.registry import built_in_folder
from clbench.results.schema import Checks, Cost, Result
from clbench.results.status import try_to_lock
from clbench.results.store import (
    MODEL_FILE,
    REPEAT_FOLDER,
    RESULT_FILE,
    is_whole,
    read_predictions,
    write_predictions,
    write_result,
)
from clbench.results.tuning import TUNING_FOLDER, logs_behind, logs_in
from clbench.runner.advice import advise_on_batchnorm, advise_on_memory
from clbench.runner.cautions import single_class_note
from clbench.runner.environment import describe_environment, reset_peak_memory
from clbench.runner.hardware import choose_threads, tuned_for
from clbench.runner.keepsakes import write_keepsakes
from clbench.runner.loop import Run
from clbench.runner.plan import Plan
from clbench.runner.spec import RunSpec
from clbench.runner.sweep import SweptRun

TRACEBACK_FILE = "traceback.txt"
SECONDS_BETWEEN_TRIES = 0.5
_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

log = logging.getLogger(__name__)


def carry_out(plan: Plan, specs: Sequence[RunSpec], signals: Collection[int] = (SIGTERM,)) -> list[Result]:
    """In this process, or with the others of torchrun. Each of `signals` saves the position and stops."""
    with terminating_on(*signals), distributed.joined(plan.device):
        return Executor(plan).run_all(specs)


class Executor:
    def __init__(self, plan: Plan) -> None:
        self.request, self.device = plan.request, plan.device
        folders = (self.request.out_folder / TUNING_FOLDER, built_in_folder() / TUNING_FOLDER)
        self.tuning_logs = [*filter(None, [self.request.tuning]), *chain(*map(logs_in, folders))]
        """The user's searches, and those behind the built-in methods' defaults."""

    def run_all(self, specs: Sequence[RunSpec]) -> list[Result]:
        """Runs that other processes hold are left until last, and then waited for.

        A spec comes after the one it requires, and has no result if that one failed.
        """
        results: dict[str, Result] = {}
        waiting, announced = dict(enumerate(specs, 1)), False
        while waiting:
            blocked: dict[int, RunSpec] = {}
            blocked_ids: set[str] = set()
            for number, spec in waiting.items():
                required = spec.requires and results.get(spec.requires.id)
                if spec.requires is None or (required and required.status == "complete"):
                    if result := results.get(spec.id) or self._attempt(
                        spec, f"[{number}/{len(specs)}] {spec.title}"
                    ):
                        results[spec.id] = result
                        continue
                elif spec.requires.id not in blocked_ids:
                    continue
                blocked[number] = spec
                blocked_ids.add(spec.id)
            if len(blocked) == len(waiting):
                if not announced:
                    log.info("%s: waiting for another process", next(iter(blocked.values())).title)
                time.sleep(SECONDS_BETWEEN_TRIES)
            waiting, announced = blocked, len(blocked) == len(waiting)
        return [results[spec.id] for spec in specs if spec.id in results]

    def _attempt(self, spec: RunSpec, heading: str) -> Result | None:
        """None if another command holds the run."""
        with ExitStack() as held:
            locks = [spec.shared_training.name, spec.id] if spec.shared_training else [spec.id]
            if not distributed.from_main(
                distributed.is_main() and all(try_to_lock(spec.out, name, held) for name in locks)
            ):
                return None
            # A failure since the command began is that of another of its processes, and stands.
            stored = distributed.from_main(
                distributed.is_main() and (self._finished(spec) or spec.failed_since(self.request.placed_at))
            )
            log.info("%s: %s", heading, "failed" if stored and stored.error else _STATES[spec.state()])
            for folder in filter(None, [spec.folder, spec.shared_training] * distributed.is_main()):
                remove_leftovers(folder)
            result = stored or self._run(spec)
            if result.status == "complete" and distributed.is_main():
                drop_unless_kept(spec.checkpoint_folder)
                if stored:
                    self._warn_of_absent_files(spec)
            return result

    def _warn_of_absent_files(self, spec: RunSpec) -> None:
        """Options that ask for files which only training writes."""
        first_state = "after-task-0.safetensors"
        absent = {
            "--keep-checkpoints": self.request.keep_checkpoints
            and not any(spec.checkpoint_folder.rglob(first_state)),
            "--tensorboard": self.request.tensorboard and not any(spec.folder.rglob("events.out.*")),
        }
        if spec.saves_model and not is_whole(spec.folder / MODEL_FILE):
            log.warning("This run has no saved model. To train it again and keep that, add --save-model.")
        for option in filter(absent.get, absent):
            log.warning(
                "%s has no effect: this run finished without it. To train it again and get those files, "
                "give another --out, or delete %s.",
                *(option, spec.folder),
            )

    def _finished(self, spec: RunSpec) -> Result | None:
        """The stored result, with any search that has since confirmed its settings."""
        result = spec.finished()
        if result is not None:
            logs = logs_behind(result.method, result.config, self.tuning_logs)
            if later := [tuning for tuning in logs if tuning not in result.tuning]:
                result = result.model_copy(update={"tuning": result.tuning + later})
                write_result(spec.folder, result)
        return result

    def _run(self, spec: RunSpec) -> Result:
        reset_peak_memory(self.device)
        checkpoints = Checkpoints(spec.checkpoint_folder, self.request.snapshots)
        threads = choose_threads(self.device, checkpoints.threads)
        checkpoints.keep_threads(threads)
        with (
            closing(Journal(spec.folder, tensorboard=self.request.tensorboard)) as journal,
            globals_restored(),
            tuned_for(self.device, spec.setup.execution, threads),
            _recording_inputs(spec),
        ):
            journal.write("start", command=self.request.command, device=str(self.device), threads=threads)
            if distributed.is_main() and spec.failed_since(""):
                # If this attempt is interrupted, the old failure must not stand for it.
                (spec.folder / RESULT_FILE).unlink(missing_ok=True)
            run = start(spec, self.device, checkpoints, cache_dir() / "features", journal)
            result = self._outcome(run)
            journal.write(result.status, seconds=result.cost.seconds, error=result.error)
        return distributed.from_main(result)

    def _outcome(self, run: Run) -> Result:
        spec = run.spec
        try:
            checks = Checks(batch_independent=run.run())
        except Exception as error:
            if isinstance(error, OSError) and error.errno in _DISK_IS_FULL:
                raise
            # Only divergence is sure to reach all processes. The others would wait for this one for ever.
            if distributed.size() > 1 and not isinstance(error, DivergedError):
                raise RunError(f"{spec.title} failed. {self._record_failure(run, error).error}") from None
            return self._record_failure(run, error)
        if not checks.batch_independent:
            log.warning(
                "%s predicts differently for an image alone and in a batch, so it is not ranked. "
                "`clbench check` says more.",
                spec.method.name,
            )
        result = self._result(run, checks, None)
        return _store(run, result) if distributed.is_main() else result

    def _record_failure(self, run: Run, error: Exception) -> Result:
        spec = run.spec
        advise_on_memory(error, spec.setup.execution.micro_batch or getattr(spec.config, "batch_size", 64))
        advise_on_batchnorm(error)
        result = self._result(run, None, spec.method.explain(error))
        if not distributed.is_main():
            return result
        log.error("%s failed. %s\n  Details: %s", spec.title, result.error, spec.folder / TRACEBACK_FILE)
        write_text(spec.folder / TRACEBACK_FILE, "".join(traceback.format_exception(error)))
        # One that was only repeated for its model keeps its scores.
        if not spec.completed():
            write_result(spec.folder, result)
        return result

    def _result(self, run: Run, checks: Checks | None, error: str | None) -> Result:
        spec, identity, counts = run.spec, run.spec.identity, run.meter.counts
        return Result(
            **dict(identity),
            id=spec.id,
            status="complete" if error is None else "failed",
            error=error,
            **run.scores(complete=error is None),
            cost=Cost(
                seconds=round(run.meter.seconds, 2),
                repeated_steps=max(0, run.steps_taken - counts.steps),
                phases={name: round(seconds, 2) for name, seconds in run.meter.phases.items()},
                **{
                    name: round(value, 4 if name == "cached_seconds" else None)
                    for name, value in asdict(counts).items()
                },
            ),
            probe_groups=spec.probe_groups,
            checks=checks,
            changed_settings=spec.changed_settings,
            class_names=spec.setup.dataset.label_names,
            domains=spec.setup.dataset.domains_in(identity.class_order),
            test_images=spec.stream.test.fingerprint,
            scope=spec.scope,
            own_data=fingerprint(spec.setup.benchmark.datasets)[:16] if spec.setup.has_own_images else "",
            request=spec.request,
            inputs=_lasting_inputs(spec),
            notes=[
                str(note) for note in (*run.method.notes, *spec.notes, single_class_note(spec)) if note != ""
            ],
            tuning=logs_behind(identity.method, identity.config, self.tuning_logs),
            environment=describe_environment(
                self.device, self.request.command, run.method.backbone.compute_mode
            ),
        )


@contextmanager
def _recording_inputs(spec: RunSpec) -> Iterator[None]:
    """At once, so that a killed run does not resume with other files either."""
    method, before = spec.method, read_inputs(spec.folder)

    def record(read: Inputs) -> None:
        if distributed.is_main():
            write_inputs(spec.folder, before | method.inputs | read)

    if method.built_in:
        yield
        return
    record({})
    with watching(method.code_files, method.root, record, ignored=[spec.out]):
        yield


def _lasting_inputs(spec: RunSpec) -> Inputs:
    passing = spec.method.inputs.keys() - spec.method.lasting_inputs().keys()
    return {name: digest for name, digest in read_inputs(spec.folder).items() if name not in passing}


def _store(run: Run, result: Result) -> Result:
    """Returns the result that stands. A run that is repeated for its model keeps its first."""
    folder, first = run.spec.folder, run.spec.completed()
    differs = first is not None and not np.array_equal(read_predictions(folder)[1], np.stack(run.predictions))
    write_inputs(folder, result.inputs)
    if first is None:
        run.write_outputs()
    write_keepsakes(run, is_repeat=differs)
    (folder / TRACEBACK_FILE).unlink(missing_ok=True)
    if first is not None and differs:
        write_predictions(folder / REPEAT_FOLDER, run.stream.test.labels, np.stack(run.predictions))
        write_result(folder / REPEAT_FOLDER, result)
        log.warning(
            "Trained again, it scores %.1f%%. Its first result, %.1f%%, stands; that of the saved model is "
            "in %s.",
            *(result.score, first.score, folder / REPEAT_FOLDER),
        )
        return first
    write_result(folder, result)
    return result


_STATES = {"done": "already done", "to run": "starting", "to resume": "resuming", "to retry": "trying again"}


def start(
    spec: RunSpec,
    device: torch.device,
    checkpoints: Checkpoints,
    feature_folder: Path,
    journal: Journal | None = None,
) -> Run:
    kind = SweptRun if spec.configuration.sweep else Run
    return kind(spec, device, checkpoints, feature_folder, journal)
