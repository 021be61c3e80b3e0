"""`clbench.analyze`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from clbench import files
from clbench.api.command import command
from clbench.errors import InputError, RunError
from clbench.inspection.study import has_every_checkpoint, study
from clbench.leaderboard.analysis_page import write_analysis
from clbench.learning.checkpoints import task_checkpoint
from clbench.learning.randomness import globals_restored
from clbench.plugins.loader import MethodName, load_method
from clbench.progress import show_messages
from clbench.protocol.access import Sees
from clbench.protocol.benchmark import Benchmark
from clbench.results.analysis import Studies, Study
from clbench.runner.execute import Executor
from clbench.runner.plan import prepare
from clbench.runner.request import RunRequest
from clbench.runner.resolve import setups_of
from clbench.runner.spec import RunSpec

ANALYSIS_FOLDER = "analysis"


@dataclass(frozen=True)
class Analysis:
    """What `analyze` measured, as `studies`, and the `page` that plots it."""

    studies: list[Study]
    """One for each benchmark."""
    page: Path
    """The plots. The figures lie beside it, in a JSON file of the same name."""


def analyze(
    method: MethodName | Sequence[MethodName],
    *,
    suite: str | None = None,
    benchmark: str | Path | Benchmark | None = None,
    data: str | Path | None = None,
    tasks: int | None = None,
    backbone: str | Path | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    limit: int | None = None,
    data_root: str | Path | None = None,
    out: str | Path = "runs",
    device: str | None = None,
    joint: MethodName = "joint",
) -> Analysis:
    """The linear probe after each task, and CKA with pre-trained and jointly trained features.

    Runs that kept their checkpoints are reused; the others are trained, and keep theirs.
    """
    request = RunRequest.among(
        locals() | {"seeds": seed, "keep_checkpoints": True}, command("analyze", locals())
    )
    show_messages()
    out, given = request.out_folder, settings or {}
    comparison = load_method(joint)
    if comparison.cls.sees != Sees.ALL:
        raise InputError(
            f"{comparison.name} does not train on all tasks at once. Give --joint a method that does."
        )
    if any(setup.benchmark.scenario != "class-incremental" for setup in setups_of(request)):
        raise InputError(
            "analyze follows class-incremental runs. Choose such a benchmark, as in --suite lite."
        )
    plan = prepare(request)
    if any(loaded.cls.sees == Sees.ALL for loaded in plan.methods):
        raise InputError(
            "A method that trains on all tasks at once has no steps to follow. Give it as --joint."
        )
    for setup in plan.setups:
        for loaded in [comparison, *filter(setup.is_for, plan.methods)]:
            plan.add(setup, loaded, given, plan.seeds_of(setup)[0])
    plan.check()
    specs = [_with_checkpoints(spec) for spec in plan.specs]
    results = Executor(plan).run_all(specs)
    if failed := [result.method for result in results if result.status == "failed"]:
        raise RunError(f"Nothing was analysed, because these runs failed: {', '.join(failed)}.")
    if incomplete := [str(spec.folder) for spec in specs if not has_every_checkpoint(spec)]:
        raise RunError(
            f"Checkpoints were removed from {', '.join(incomplete)}. Delete that, and run this again."
        )

    studies = []
    with globals_restored():
        for setup in plan.setups:
            joint_spec, *others = (spec for spec in specs if spec.setup is setup)
            studies.append(study(joint_spec, others, plan.device))
    page = out / ANALYSIS_FOLDER / f"analysis-{files.fingerprint([spec.id for spec in specs])[:8]}.html"
    files.write_text(page.with_suffix(".json"), Studies(studies=studies).model_dump_json(indent=1) + "\n")
    return Analysis(studies, write_analysis(studies, page))


def _with_checkpoints(spec: RunSpec) -> RunSpec:
    """A run that has already dropped checkpoints is repeated aside, so that its result stays as it is."""
    usable = spec.state() == "to run" or task_checkpoint(spec.checkpoint_folder, 0).exists()
    return spec if usable else replace(spec, out=spec.out / ANALYSIS_FOLDER / "runs")
