"""The one search, for a sweep and for `clbench tune`: each trial is a run on validation images."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from clbench.errors import RunError
from clbench.learning import distributed
from clbench.learning.checkpoints import Checkpoints, SnapshotPolicy, discard_states
from clbench.learning.journal import Journal
from clbench.learning.method import RateSweep
from clbench.results.metrics import count_per_task
from clbench.results.ranking import describe_settings
from clbench.results.schema import Cost, Result, Sweep, Trial
from clbench.results.store import best_trial
from clbench.runner.job import Job
from clbench.runner.spec import RunSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    """What a sweep found. There is no refit: the run is tested on the states of the best trial."""

    job: Job
    """The run, at the chosen settings."""
    sweep: Sweep
    folder: Path
    """Of the best trial's states."""
    head: int | None
    """Its place among the heads, where one training served all rates."""
    costs: list[Cost]


def trials_of(job: Job, result: Result, keys: Sequence[str]) -> list[Trial]:
    """`keys` are the settings that are searched."""
    if job.rates and result.sweep:
        trials = result.sweep.trials
    else:
        # Only the cause: a log travels with results, and the place is a local path.
        error = result.error and result.error.partition("\n")[0]
        settings = {key: job.identity.config[key] for key in keys}
        trials = [
            Trial(
                settings=settings,
                score=None if error else result.score,
                seconds=result.cost.seconds,
                error=error,
            )
        ]
    for trial in trials:
        verdict = "failed" if trial.score is None else f"{trial.score:.1f}% on validation images"
        log.info("  %s: %s", describe_settings(trial.settings), verdict)
    return trials


def sweep(job: Job, policy: SnapshotPolicy, journal: Journal, run_job: Callable[..., Result]) -> Choice:
    configuration, costs = job.spec.configuration, []
    candidates = configuration.candidates()
    trainings = [candidates] if sweeps_at_once(job.spec) else [[candidate] for candidate in candidates]
    tried: list[tuple[Trial, Job]] = []
    for number, served in enumerate(trainings):
        trial = _trial(job, served, number)
        journal.trial = number
        stored = distributed.from_main(trial.stored())
        result = stored or run_job(trial, checkpoints=Checkpoints(trial.folder, replace(policy, keep=True)))
        costs.append(result.cost)
        if trial.rates and result.error:
            # One rate's divergence stopped them all, so each gets a training of its own.
            trainings += [[candidate] for candidate in served]
        else:
            found = trials_of(trial, result, list(configuration.sweep))
            journal.write("validation", candidates=served, scores=[each.score for each in found])
            tried += [(each, trial) for each in found]
        journal.trial, best = None, best_trial(each for each, _ in tried)
        winner = next((trial for each, trial in tried if each is best), None)
        for beaten in {trial, *(other for _, other in tried)} - {winner}:
            discard_states(beaten.folder)
    if best is None or winner is None or job.validation is None:
        raise RunError(f"Every trial of the sweep diverged. {result.error}")
    log.info("  chosen on validation images: %s", describe_settings(best.settings))
    return Choice(
        replace(
            job, spec=replace(job.spec, configuration=configuration.at(best.settings)), shared_training=None
        ),
        Sweep(
            trials=[each for each, _ in tried],
            chosen=best.settings,
            validation_images=len(job.validation.test),
        ),
        winner.folder,
        candidates.index(best.settings) if winner.rates else None,
        costs,
    )


def sweeps_at_once(spec: RunSpec) -> bool:
    """Whether one training serves all candidates. Clipping would tie the heads' steps to each other."""
    clips = spec.training is not None and spec.training.clip_norm > 0
    only_the_end_counts = spec.setup.scenario.score in ("last_acc", "avg_acc")
    return (
        issubclass(spec.method.cls, RateSweep)
        and list(spec.configuration.sweep) == ["lr"]
        and only_the_end_counts
        and not clips
    )


def _trial(job: Job, candidates: Sequence[dict[str, Any]], number: int) -> Job:
    assert job.validation is not None
    spec, name = (
        replace(job.spec, configuration=job.spec.configuration.at(candidates[0]), saves_model=False),
        f"trial-{number}",
    )
    changes = {
        "evaluated_on": "validation",
        "config": spec.configuration.plain(),
        "test_counts": count_per_task(job.validation.test_groups, len(job.identity.task_sizes)),
    }
    return replace(
        job,
        spec=spec,
        stream=job.validation,
        validation=None,
        identity=job.identity.model_copy(update=changes),
        folder=job.checkpoint_folder / name,
        # Each trial's network is shared, because another split may choose another.
        shared_training=job.shared_training and job.shared_training / name,
        is_trial=True,
        rates=job.spec.configuration.sweep["lr"] if len(candidates) > 1 else (),
    )
