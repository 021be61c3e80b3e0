"""A plan as plain data: what will run, what it costs, and what is missing."""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from clbench.data.catalog import DATASETS
from clbench.learning.rate_sweep import RateSweep
from clbench.protocol.splits import split_for
from clbench.runner.job import Job, JobState
from clbench.runner.plan import Plan
from clbench.runner.pretraining_jobs import StageJob
from clbench.runner.pretraining_setup import ProbeSetup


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
    state: JobState
    trainings: int = 1
    """More than one where a sweep trains its trials in turn."""
    is_stage_a: bool = False
    is_probe: bool = False
    """Whether it is a probe of pretraining, or the reference of one."""


@dataclass(frozen=True)
class Outline:
    runs: list[PlannedRun]
    device: str
    missing: list[str]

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
        return text


def outline(plan: Plan, where: str = "") -> Outline:
    return Outline(
        [_planned(job, plan.is_addressable(job)) for job in plan.jobs],
        where or str(plan.device),
        plan.missing,
    )


def _planned(job: Job, addressable: bool) -> PlannedRun:
    setup, config = job.setup, job.configuration.plain()
    sizes, images = (job.stream.split.task_sizes, len(job.stream.train)) if addressable else _estimate(job)
    trainings = len(job.configuration.candidates())
    if issubclass(job.method.cls, RateSweep) and not config.get("clip_norm"):
        trainings = 1
    if isinstance(job, StageJob):
        del config["epochs"]
        of_a = images and sizes and job.epochs_of_a * images * sizes[0] // sum(sizes)
        images = job.budget if addressable else job.given_budget or of_a or None
    elif images is not None:
        if sizes and job.method.cls.sees == "earlier":
            images = images * sum(accumulate(sizes)) // sum(sizes)
        images *= config.get("epochs", 0) * trainings
    return PlannedRun(
        benchmark=setup.benchmark.name,
        backbone=setup.backbone_info.name,
        method=job.method.name,
        seed=job.seed,
        is_reference=job.is_reference,
        overrides=setup.overrides,
        config=config,
        task_sizes=sizes,
        train_images=images,
        state=job.state() if addressable else "to run",
        trainings=trainings,
        is_stage_a=isinstance(job, StageJob) and job.is_stage_a,
        is_probe=isinstance(setup, ProbeSetup),
    )


def _estimate(job: Job) -> tuple[tuple[int, ...] | None, int | None]:
    setup = job.setup
    if info := DATASETS.get(setup.benchmark.dataset):
        classes, images = info.classes, info.train_count
    elif setup.located_data is not None:
        classes, images = len(setup.dataset.class_names), None
    else:
        return None, None
    split = split_for(setup.benchmark, classes, job.seed)
    if images is not None:
        images = (
            min(images, classes * (setup.per_class("train") or images)) * len(split.class_order) // classes
        )
        if not (info and info.val_count):
            images = round(images * (1 - setup.benchmark.validation_share))
    return split.task_sizes, images
