"""A plan as plain data: what will run, what is missing, and how long it takes by a few timed batches."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from clbench.backbones.compute_mode import image_layout
from clbench.data.catalog import DATASETS
from clbench.files import fingerprint
from clbench.learning import distributed
from clbench.learning.randomness import globals_restored
from clbench.protocol.settings import Sees
from clbench.runner.device import choose_compute_mode, is_out_of_memory, prepare_network, tuned_for
from clbench.runner.images import split_of
from clbench.runner.job import Job, RunState
from clbench.runner.plan import Plan
from clbench.runner.search import sweeps_at_once
from clbench.runner.setups import Setup
from clbench.runner.spec import RunSpec

# 20,000 images of 224 px. For less, the timing itself would be a noticeable part of the wait.
MIN_PIXELS_TO_ESTIMATE = 10**9
PIXELS_PER_TIMED_BATCH = {"cpu": 4 * 224**2, "mps": 16 * 224**2, "cuda": 64 * 224**2}


@dataclass(frozen=True)
class TimeEstimate:
    methods: float
    references: float
    """Both in seconds, on one device."""

    def __str__(self) -> str:
        parts = {"the methods": self.methods, "the scratch references": self.references}
        times = " and ".join(f"{_rounded(seconds)} for {name}" for name, seconds in parts.items() if seconds)
        advice = " --no-reference leaves the references out." if self.methods and self.references else ""
        return f"Estimated time on one device, with nothing cached or resumed: {times}.{advice}"


def _rounded(seconds: float) -> str:
    units = {"days": 86400, "hours": 3600, "minutes": 60}
    unit, size = next(((unit, size) for unit, size in units.items() if seconds >= 2 * size), ("seconds", 1))
    return f"{float(f'{seconds / size:.2g}'):,g} {unit}"


@dataclass(frozen=True)
class PlannedRun:
    benchmark: str
    backbone: str
    method: str
    seed: int
    is_reference: bool
    overrides: dict[str, Any]
    config: dict[str, Any]
    changed_settings: dict[str, Any]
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
    notes: tuple[str, ...] = ()
    """Where its settings come from, and where they are not its authors'."""


@dataclass(frozen=True)
class PlanOverview:
    runs: list[PlannedRun]
    device: str
    missing: list[str]
    estimate: TimeEstimate | None = None
    """Only for long work on this machine, and only once the backbone is there."""

    @property
    def summary(self) -> str:
        counts = Counter(run.state for run in self.runs)
        states = ", ".join(f"{count} {state}" for state, count in counts.items())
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


class _Sizes(NamedTuple):
    """None where the data must be read to know."""

    tasks: tuple[int, ...] | None
    train: int | None
    test: int
    train_by_task: Sequence[float] = ()


class _Passes(NamedTuple):
    """The images that one run sends through its backbone."""

    spec: RunSpec
    trained: int = 0
    evaluated: int = 0
    embedded: int = 0
    """By a frozen backbone, whose features serve the other runs on the same images too."""


def overview(plan: Plan) -> PlanOverview:
    runs, passes, trained = [], [], set()
    for spec in plan.specs:
        job = plan.load_if_possible(spec)
        sizes = _sizes(spec, job)
        run = _planned(spec, job, sizes)
        if run.state != "done":
            if spec.is_reference and not run.is_probe:
                stored = job and job.shared_training and any(job.shared_training.rglob("*.safetensors"))
                if (stored and run.state == "to run") or _declared_training(spec) in trained:
                    run = replace(run, train_images=0)
                trained.add(_declared_training(spec))
            passes.append(_passes(spec, sizes, run.train_images or 0))
        runs.append(run)
    request = plan.request
    where = request.launcher.title() if request.remote else ", ".join(request.workers) or str(plan.device)
    estimate = None if request.remote else estimate_time(passes, plan.device)
    return PlanOverview(runs, where, plan.missing, estimate)


def _sizes(spec: RunSpec, job: Job | None) -> _Sizes:
    if job:
        tasks, parts = job.identity.split.task_sizes, job.stream.parts
        by_task = [sum(len(part.rows) for part in parts if part.task == at) for at in range(len(tasks))]
        return _Sizes(tasks, len(job.stream.train), len(job.stream.test), by_task)
    setup, benchmark = spec.setup, spec.setup.benchmark
    if (info := DATASETS.get(benchmark.dataset)) is None:
        return _Sizes(split_of(setup, spec.seed).task_sizes if setup.located_data else None, None, 0)
    split = benchmark.split(info.labels, spec.seed)

    def used(count: int, per_class: int | None) -> int:
        return min(count, info.labels * (per_class or count)) * len(split.class_order) // info.labels

    train = used(info.train_count, setup.per_class("train"))
    if not info.val_count:
        train = round(train * (1 - benchmark.validation_share))
    first, *later = split.task_sizes
    each = train / sum(split.task_sizes)
    each_later = min(each, benchmark.shots) if benchmark.scenario == "few-shot" else each
    expected = [first * each, *(size * each_later for size in later)]
    test = used(info.test_count, setup.per_class("test"))
    return _Sizes(split.task_sizes, round(sum(expected)), test, expected)


def _planned(spec: RunSpec, job: Job | None, sizes: _Sizes) -> PlannedRun:
    setup, tasks, images = spec.setup, sizes.tasks, sizes.train
    trainings = 1 if sweeps_at_once(spec) else len(spec.configuration.candidates())
    if setup.stages:
        of_a = images and tasks and spec.epochs * images * tasks[0] // sum(tasks)
        images = job.budget if job else spec.budget or of_a or None
    elif images is not None:
        images = _images_trained_on(spec, sizes) * trainings
    published = setup.benchmark.published_settings(spec.method.base_name)
    source = [f"Settings from {published.source}."] if published.source else []
    return PlannedRun(
        benchmark=setup.benchmark.name,
        backbone=setup.backbone_info.name,
        method=spec.method.name,
        seed=spec.seed,
        is_reference=spec.is_reference,
        overrides=setup.overrides,
        config=spec.stated_config,
        changed_settings=spec.changed_settings,
        task_sizes=tasks,
        train_images=images,
        state=job.state() if job else "to run",
        trainings=trainings,
        is_stage_a=spec.is_stage_a,
        is_probe=setup.is_probe,
        stage_names=tuple(stage.name for stage in setup.benchmark.sequence),
        notes=(*source, *published.notes_on(spec.stated_config, spec.changed_settings)),
    )


def _images_trained_on(spec: RunSpec, sizes: _Sizes) -> int:
    cls, seen = spec.method.cls, sizes.train_by_task
    if cls.sees == Sees.ALL:
        return (sizes.train or 0) * spec.epochs
    seen = list(accumulate(seen)) if cls.sees == Sees.SO_FAR else seen
    training = None if spec.learns_online else spec.training
    trained = enumerate(seen[: cls.frozen_after(spec.config)])
    return round(sum(count * (training.epochs_of(at) if training else spec.epochs) for at, count in trained))


def _declared_training(spec: RunSpec) -> str:
    """Equal for references that share their training, as far as one can tell without reading images."""
    setup, keys = spec.setup, {"dataset", "class_order", "domain_order", "validation_share", "input"}
    data = setup.benchmark.model_dump(mode="json", include=keys), setup.per_class("train")
    return fingerprint([data, setup.architecture, spec.seed, spec.configuration.plain()])


def _passes(spec: RunSpec, sizes: _Sizes, trained: int) -> _Passes:
    cls, train, test = spec.method.cls, sizes.train or 0, sizes.test
    if not cls.trains_backbone or cls.frozen_after(spec.config) == 0:
        return _Passes(spec, embedded=train * (spec.training.cached_views if spec.training else 1) + test)
    if cls.frozen_after(spec.config):
        # Each run has adapted its own network, so no other run shares these features.
        return _Passes(spec, trained, train + test)
    tests = 1 if cls.sees == Sees.ALL or spec.setup.stages else len(sizes.tasks or ())
    return _Passes(spec, trained, test * tests if spec.setup.scenario.by_domain else test * (tests + 1) // 2)


def estimate_time(work: Sequence[_Passes], device: torch.device) -> TimeEstimate | None:
    if distributed.under_torchrun() or not all(item.spec.setup.located_backbone for item in work):
        return None
    pixels = sum(sum(images) * spec.setup.pipeline.size**2 for spec, *images in work)
    if pixels < MIN_PIXELS_TO_ESTIMATE:
        return None
    setups = {_network(item.spec.setup): item.spec.setup for item in work}
    try:
        speeds = {network: seconds_per_image(setup, device) for network, setup in setups.items()}
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return None
    seconds, cached = {False: 0.0, True: 0.0}, Counter[object]()
    for spec, trained, evaluated, embedded in work:
        training, inference = speeds[_network(spec.setup)]
        new = max(0, embedded - cached[spec.setup, spec.requires])
        cached[spec.setup, spec.requires] += new
        seconds[spec.is_reference] += trained * training + (evaluated + new) * inference
    return TimeEstimate(seconds[False], seconds[True])


def _network(setup: Setup) -> tuple[str, int]:
    return setup.architecture, setup.pipeline.size


def seconds_per_image(setup: Setup, device: torch.device) -> tuple[float, float]:
    """In training and in inference, uncompiled and with random weights."""
    from torch.utils.benchmark import Timer

    size, execution = setup.pipeline.size, setup.request.execution
    count = min(max(2, PIXELS_PER_TIMED_BATCH[device.type] // size**2), execution.micro_batch or 128)
    with globals_restored(), tuned_for(device, execution):
        backbone = setup.backbone.build(size, pretrained=False).to(device)
        prepare_network(backbone, choose_compute_mode(execution, device, backbone))
        images = torch.randn(count, 3, size, size).to(device, memory_format=image_layout(device.type))
        names = {"backbone": backbone, "images": images}
        timer = partial(Timer, globals=names, num_threads=torch.get_num_threads())
        with torch.enable_grad():
            training = timer("backbone(images).sum().backward()").blocked_autorange()
        with torch.no_grad():
            inference = timer("backbone.eval()(images)").blocked_autorange()
    return training.median / count, inference.median / count
