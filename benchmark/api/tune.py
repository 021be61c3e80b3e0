"""`clbench.tune`: a search with a fixed budget, scored on part of the training data."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clbench import files
from clbench.api.command import command
from clbench.learning.checkpoints import SnapshotPolicy
from clbench.plugins.loader import MethodName
from clbench.progress import show_messages
from clbench.protocol.benchmark import Benchmark
from clbench.protocol.search import Choices, Strategy, trial_settings
from clbench.protocol.settings import setting_fields
from clbench.results.schema import Result, Trial, TuningLog
from clbench.results.tuning import TUNING_FOLDER
from clbench.runner.execute import Executor
from clbench.runner.plan import Workplace, prepare
from clbench.runner.request import Problems, Target, load_methods
from clbench.runner.setup import VALIDATION_SHARE
from clbench.runner.spec import folder_name

DEFAULT_TRIALS = 8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tuning:
    log: TuningLog
    path: Path
    """The saved log, for `run(tuned=...)`."""


def tune(
    method: MethodName,
    *,
    search: Mapping[str, Choices],
    suite: str | None = None,
    benchmark: str | Path | Benchmark | None = None,
    data: str | Path | None = None,
    tasks: int | None = None,
    trials: int = DEFAULT_TRIALS,
    strategy: Strategy = "grid",
    first_tasks: int | None = None,
    backbone: str | Path | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    limit: int | None = None,
    data_root: str | Path | None = None,
    out: str | Path = "runs",
    device: str | None = None,
) -> Tuning:
    """Search one method's settings on one benchmark. Test data is never loaded; trials resume."""
    typed = command("tune", locals())
    show_messages()
    fixed, folder = dict(settings or {}), Path(out).expanduser() / TUNING_FOLDER
    target = Target(suite, benchmark, data, tasks, backbone, overrides or {}, limit)
    problems = Problems()
    loaded = load_methods(method, problems)
    setups = []
    with problems.gathering():
        setups = target.setups()
    if len(loaded) > 1 or len(setups) > 1:
        problems.append("Tune one method on one benchmark at a time: give one --method and --benchmark.")
    if any(setup.benchmark.stages for setup in setups):
        problems.append("Pretraining holds no images out, so it cannot be tuned. Compare its probes' sweeps.")
    problems.extend(
        f"{key} is both searched and fixed. Drop it from --set." for key in search if key in fixed
    )
    if setups and first_tasks is not None and not 1 <= first_tasks <= setups[0].benchmark.tasks:
        problems.append(f"--first-tasks must be from 1 to {setups[0].benchmark.tasks}, not {first_tasks}.")
    problems.raise_any()
    seed = setups[0].benchmark.seeds[0] if seed is None else seed

    whole = frozenset(
        key for key, field in setting_fields(loaded[0].cls.Config).items() if field.annotation is int
    )
    candidates = [fixed | trial for trial in trial_settings(search, strategy, trials, seed, whole)]
    plan = prepare(
        method, target, Workplace(files.data_root(data_root), folder / "trials", device), candidates, seed
    )
    (setup,) = plan.setups
    setup.evaluated_on, setup.first_tasks = "validation", first_tasks
    for candidate in candidates:
        plan.add(setup, plan.methods[0], candidate, seed)
    plan.check()
    results = Executor(plan.device, typed, SnapshotPolicy()).run_all(plan.specs)

    tuning = _log_of(results, list(search), list(fixed), strategy, trials)
    name = f"{folder_name(tuning.method)}-{files.fingerprint([result.id for result in results])[:8]}.json"
    files.write_text(folder / name, tuning.model_dump_json(indent=1) + "\n")
    return Tuning(tuning, folder / name)


def _log_of(
    results: list[Result], searched: list[str], fixed: list[str], strategy: Strategy, budget: int
) -> TuningLog:
    trials = [_trial(result, searched) for result in results]
    best = max(
        (trial for trial in trials if trial.score is not None), key=lambda t: t.score or 0, default=None
    )
    first = results[0]
    return TuningLog(
        method=first.method,
        benchmark=first.benchmark,
        backbone=first.backbone,
        seed=first.seed,
        tasks=len(first.task_sizes),
        validation_share=VALIDATION_SHARE,
        overrides=first.overrides,
        strategy=strategy,
        budget=budget,
        fixed={key: first.config[key] for key in fixed},
        trials=trials,
        best=best.settings if best else None,
    )


def _trial(result: Result, searched: list[str]) -> Trial:
    # Only the cause: the log travels with results, and the place is a local path.
    error = result.error and result.error.partition("\n")[0]
    if result.checks and not result.checks.batch_independent:
        error = "Its predictions depend on the batch."
    settings = {key: result.config[key] for key in searched}
    return Trial(
        settings=settings, score=None if error else result.score, seconds=result.cost.seconds, error=error
    )
