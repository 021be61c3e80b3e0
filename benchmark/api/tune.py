"""`clbench.tune`: a search with a fixed budget, scored on part of the training data."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clbench import files
from clbench.api.command import command
from clbench.errors import Problems
from clbench.plugins.loader import LoadedMethod, MethodName
from clbench.progress import show_messages
from clbench.protocol.benchmark import Benchmark
from clbench.protocol.search import Choices, Strategy, trial_settings
from clbench.protocol.settings import setting_fields
from clbench.results.schema import Result, Trial, TuningLog
from clbench.results.tuning import TUNING_FOLDER
from clbench.runner.execute import Executor
from clbench.runner.plan import prepare
from clbench.runner.pretraining_setup import PretrainingSetup
from clbench.runner.request import RunRequest
from clbench.runner.resolve import load_methods, setups_of
from clbench.runner.search import Search
from clbench.runner.setup import VALIDATION_SHARE, Setup
from clbench.runner.spec import RunSpec, folder_name

DEFAULT_TRIALS = 8


@dataclass(frozen=True)
class Tuning:
    """The `log` of a search, and the `path` where it is saved."""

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
    by_domain: bool = False,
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
    folder = Path(out).expanduser() / TUNING_FOLDER
    request = RunRequest.among(locals() | {"seeds": seed, "out": folder / "trials"}, typed)
    show_messages()
    loaded, setup = _subject(request, list(search), first_tasks)
    seed, fixed = setup.benchmark.seeds[0] if seed is None else seed, dict(settings or {})
    whole = frozenset(
        key for key, field in setting_fields(loaded.cls.Config).items() if field.annotation is int
    )
    candidates = [fixed | trial for trial in trial_settings(search, strategy, trials, seed, whole)]
    if isinstance(setup, PretrainingSetup):
        # Probes are scored on test images, so they cannot choose.
        request.overrides = {**(overrides or {}), "budgets": [min(setup.stages.budgets)], "probes": []}
    plan = prepare(request, candidates)
    (setup,) = plan.setups
    setup.evaluated_on, setup.first_tasks = "validation", first_tasks
    specs = []
    for candidate in candidates:
        plan.add_all(setup, [(plan.methods[0], candidate)], seed)
        specs.append(plan.specs[-1])
    plan.check()

    def train(_: range) -> list[list[Trial]]:
        results = {result.id: result for result in Executor(plan).run_all(plan.specs)}
        return [[_trial(spec, results, list(search))] for spec in specs]

    searched = Search(candidates)
    searched.run(train)
    first = specs[0].identity
    tuning = TuningLog(
        **first.model_dump(include={"method", "benchmark", "backbone", "seed", "overrides"}),
        tasks=len(first.task_sizes),
        validation_share=VALIDATION_SHARE,
        strategy=strategy,
        budget=trials,
        fixed={key: first.config[key] for key in fixed},
        trials=searched.trials,
        best=searched.best.settings if searched.best else None,
    )
    name = f"{folder_name(tuning.method)}-{files.fingerprint([spec.id for spec in specs])[:8]}.json"
    files.write_text(folder / name, tuning.model_dump_json(indent=1) + "\n")
    return Tuning(tuning, folder / name)


def _subject(request: RunRequest, searched: list[str], first_tasks: int | None) -> tuple[LoadedMethod, Setup]:
    problems, setups = Problems(), []
    loaded = load_methods(request.method, problems)
    with problems.gathering():
        setups = setups_of(request, loaded)
    if len(loaded) > 1 or len(setups) > 1:
        problems.append(
            "Tune one method on one benchmark at a time: give one --method, --benchmark and --backbone."
        )
    both = [key for key in searched if key in (request.settings or {})]
    problems.extend(f"{key} is both searched and fixed. Drop it from --set." for key in both)
    if setups and first_tasks is not None:
        if setups[0].benchmark.stages:
            problems.append("Pretraining has no first tasks. To shorten a trial, use --override budgets=N.")
        elif (
            not 1
            <= first_tasks
            <= (count := setups[0].benchmark.tasks + bool(setups[0].benchmark.base_classes))
        ):
            problems.append(f"--first-tasks must be from 1 to {count}, not {first_tasks}.")
    problems.raise_any()
    return loaded[0], setups[0]


def _trial(spec: RunSpec, results: Mapping[str, Result], searched: list[str]) -> Trial:
    """A run without a result was not started, because its parent failed."""
    result = results.get(spec.id) or results[(spec.requires or spec).id]
    # Only the cause: the log travels with results, and the place is a local path.
    error = result.error and result.error.partition("\n")[0]
    if result.checks and not result.checks.batch_independent:
        error = "Its predictions depend on the batch."
    settings = {key: spec.identity.config[key] for key in searched}
    return Trial(
        settings=settings, score=None if error else result.score, seconds=result.cost.seconds, error=error
    )
