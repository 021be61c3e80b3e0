"""A plan as plain data: what will run, what it costs, and what is missing."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from clbench.data.catalog import DATASETS
from clbench.files import fingerprint
from clbench.protocol.access import Sees
from clbench.runner.estimate import TimeEstimate, Work, estimate_time
from clbench.runner.plan import Plan
from clbench.runner.pretraining_setup import ProbeSetup
from clbench.runner.pretraining_specs import StageSpec
from clbench.runner.spec import RunSpec, RunState
from clbench.runner.sweep import sweeps_at_once


@dataclass(frozen=True)
class PlannedRun:
    benchmark: str
    backbone: str
    method: str
    seed: int
    is_reference: bool
    overrides: dict[str, Any]
    config: dict[str, Any]
    task_sizes: tuple[int, ...] | None
    train_images: int | None
    """Of all its trainings, replay aside; None where the data must be read to know."""
    state: RunState
    trainings: int = 1
    """More than one where a sweep trains its trials in turn."""
    is_stage_a: bool = False
    is_probe: bool = False
    """Whether it is a probe of pretraining, or the reference of one."""
    stage_names: tuple[str, ...] = ()
    """Where a benchmark lists its stages: those up to this run's own."""


@dataclass(frozen=True)
class PlanOverview:
    runs: list[PlannedRun]
    device: str
    missing: list[str]
    estimate: TimeEstimate | None = None
    """Only for long work on this machine, and only once the backbone is there."""

    @property
    def summary(self) -> str:
        states = ", ".join(
            f"{count} {state}" for state, count in Counter(run.state for run in self.runs).items()
        )
        text = f"{len(self.runs)} {'run' if len(self.runs) == 1 else 'runs'} on {self.device}: {states}."
        pending = [run for run in self.runs if run.state != "done"]
        images = sum(run.train_images or 0 for run in pending)
        for_references = sum(run.train_images or 0 for run in pending if run.is_reference)
        if (trainings := sum(run.trainings for run in pending)) > len(pending):
            text += f" With their sweeps, that is {trainings:,} trainings."
        if images:
            text += f" About {images:,} training images"
            text += f", {for_references:,} of them for scratch references." if for_references else "."
        return f"{text}\n{self.estimate}" if self.estimate else text


def overview(plan: Plan) -> PlanOverview:
    runs, work, trained = [], [], set()
    for spec in plan.specs:
        addressable = plan.is_addressable(spec)
        run = _planned(spec, addressable)
        if spec.is_reference and not run.is_probe and run.state != "done":
            stored = addressable and spec.shared_training and any(spec.shared_training.rglob("*.safetensors"))
            if (stored and run.state == "to run") or _declared_training(spec) in trained:
                run = replace(run, train_images=0)
            trained.add(_declared_training(spec))
        runs.append(run)
        if run.state != "done":
            work.append(_work(spec, run, addressable))
    request = plan.request
    estimate = None if request.remote else estimate_time(work, plan.device)
    where = request.launcher.title() if request.remote else ", ".join(request.workers) or str(plan.device)
    return PlanOverview(runs, where, plan.missing, estimate)


def _declared_training(spec: RunSpec) -> str:
    """Equal for references that share their training, as far as one can tell without reading images."""
    setup, benchmark = spec.setup, spec.setup.benchmark
    data = benchmark.model_dump(
        mode="json", include={"dataset", "class_order", "domain_order", "validation_share", "input"}
    )
    return fingerprint(
        [data, setup.per_class("train"), setup.architecture, spec.seed, spec.configuration.plain()]
    )


def _work(spec: RunSpec, run: PlannedRun, addressable: bool) -> Work:
    if addressable:
        train, test = len(spec.stream.train), len(spec.stream.test)
    else:
        info, train = DATASETS.get(spec.setup.benchmark.dataset), _estimate(spec)[1] or 0
        test = 0
        if info and run.task_sizes:
            test = min(info.test_count, info.labels * (spec.setup.per_class("test") or info.test_count))
            test = test * sum(run.task_sizes) // info.labels
    frozen_after = _frozen_after(spec)
    if not spec.method.cls.trains_backbone or frozen_after == 0:
        return Work(spec, embedded=train * max(1, run.config.get("views", 1)) + test)
    if frozen_after:
        # Each run has adapted its own network, so no other run shares these features.
        return Work(spec, trained=run.train_images or 0, evaluated=train + test)
    tasks = (
        len(run.task_sizes or ())
        if spec.method.cls.sees != Sees.ALL and not isinstance(spec, StageSpec)
        else 1
    )
    evaluated = test * tasks if spec.setup.scenario.by_domain else test * (tasks + 1) // 2
    return Work(spec, trained=run.train_images or 0, evaluated=evaluated)


def _frozen_after(spec: RunSpec) -> int | None:
    return spec.method.cls.frozen_after(spec.configuration.config)


def _planned(spec: RunSpec, addressable: bool) -> PlannedRun:
    setup, config = spec.setup, spec.configuration.plain()
    sizes, images = (spec.stream.split.task_sizes, len(spec.stream.train)) if addressable else _estimate(spec)
    trainings = 1 if sweeps_at_once(spec) else len(spec.configuration.candidates())
    if isinstance(spec, StageSpec):
        del config["epochs"]
        of_a = images and sizes and spec.epochs_of_a * images * sizes[0] // sum(sizes)
        images = spec.budget if addressable else spec.given_budget or of_a or None
    elif images is not None:
        if sizes and spec.method.cls.sees != Sees.ALL:
            seen = tuple(accumulate(sizes)) if spec.method.cls.sees == Sees.SO_FAR else sizes
            images = images * sum(seen[: _frozen_after(spec)]) // sum(sizes)
        images *= config.get("epochs", 0) * trainings
    return PlannedRun(
        benchmark=setup.benchmark.name,
        backbone=setup.backbone_info.name,
        method=spec.method.name,
        seed=spec.seed,
        is_reference=spec.is_reference,
        overrides=setup.overrides,
        config=config,
        task_sizes=sizes,
        train_images=images,
        state=spec.state() if addressable else "to run",
        trainings=trainings,
        is_stage_a=isinstance(spec, StageSpec) and spec.is_stage_a,
        is_probe=isinstance(setup, ProbeSetup),
        stage_names=tuple(stage.name for stage in setup.benchmark.sequence),
    )


def _estimate(spec: RunSpec) -> tuple[tuple[int, ...] | None, int | None]:
    setup = spec.setup
    if info := DATASETS.get(setup.benchmark.dataset):
        classes, images = info.labels, info.train_count
    elif setup.located_data is not None:
        classes, images = len(setup.dataset.label_names), None
    else:
        return None, None
    split = setup.benchmark.split(classes, spec.seed)
    if images is not None:
        images = (
            min(images, classes * (setup.per_class("train") or images)) * len(split.class_order) // classes
        )
        if not (info and info.val_count):
            images = round(images * (1 - setup.benchmark.validation_share))
    return split.task_sizes, images
