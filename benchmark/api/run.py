"""`clbench.run`."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clbench import files
from clbench.api.command import command
from clbench.errors import InputError, unknown_name
from clbench.launch.local import parse_devices, run_on_devices
from clbench.launch.publishing import publish
from clbench.launch.slurm import require_slurm, submit
from clbench.learning import distributed
from clbench.learning.checkpoints import SnapshotPolicy
from clbench.learning.journal import require_tensorboard
from clbench.plugins.loader import MethodName
from clbench.progress import quiet, show_messages
from clbench.protocol.benchmark import Benchmark
from clbench.protocol.execution import Execution
from clbench.protocol.settings import validated
from clbench.results.pretraining import Comparison, compare_strategies
from clbench.results.probes import SuiteSummary, summarise_probe_suites
from clbench.results.ranking import Ranking, rank
from clbench.results.schema import Result
from clbench.results.status import record_plan
from clbench.results.tuning import read_tuning_log
from clbench.runner.order import Order
from clbench.runner.overview import PlanOverview, overview
from clbench.runner.plan import Plan, Workplace
from clbench.runner.pretraining_setup import ProbeSetup
from clbench.runner.request import Target

LAUNCHERS = ("local", "slurm")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Report:
    plan: PlanOverview
    results: list[Result] = field(default_factory=list)
    """One for each run of the plan, whether it ran now or before. None in a dry run, and none for
    a run that needed another that failed."""
    folders: list[Path] = field(default_factory=list)
    """Where each result and its predictions lie."""
    rankings: list[Ranking] = field(default_factory=list)
    """The rankings that these results are in, with all else under `out` that compares with them."""
    page: Path | None = None
    comparisons: list[Comparison] = field(default_factory=list)
    """Likewise for continual pretraining: its strategies, with their probes."""
    summaries: list[SuiteSummary] = field(default_factory=list)
    """Likewise for the suites of probes."""
    submitted: list[str] = field(default_factory=list)
    """Slurm's ids, where the runs were handed to it. There are no results then."""

    @property
    def failed(self) -> list[Result]:
        return [result for result in self.results if result.status == "failed"]


def run(
    method: MethodName | Sequence[MethodName],
    *,
    suite: str | None = None,
    benchmark: str | Path | Benchmark | None = None,
    data: str | Path | None = None,
    tasks: int | None = None,
    backbone: str | Path | None = None,
    stage_a: str | Path | None = None,
    seeds: str | int | Sequence[int] | None = None,
    settings: Mapping[str, Any] | None = None,
    tuned: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    limit: int | None = None,
    data_root: str | Path | None = None,
    out: str | Path = "runs",
    device: str | None = None,
    devices: str | Sequence[str | int] | None = None,
    launcher: str = "local",
    slurm: Mapping[str, Any] | None = None,
    precision: str = "auto",
    micro_batch: int | None = None,
    deterministic: bool = False,
    compile: str = "auto",
    tensorboard: bool = False,
    reference: bool = True,
    skip_missing: bool = False,
    dry_run: bool = False,
    keep_checkpoints: bool = False,
    snapshot_seconds: float = SnapshotPolicy.seconds,
    snapshot_steps: int | None = None,
) -> Report:
    """Run methods on benchmarks, continuing whatever an earlier call left, and render the leaderboard.

    The arguments are the options of `clbench run`. Bad input raises `InputError` before any training.
    A run that fails does not raise: it is in `Report.failed`.
    """
    typed = command("run", locals())
    show_messages()
    out = Path(out).expanduser()
    choices = {
        "precision": precision,
        "micro_batch": micro_batch,
        "deterministic": deterministic,
        "compile": compile,
    }
    _check_placement(device, devices, launcher, slurm)
    workers = parse_devices(devices) if devices is not None else []
    order = Order(
        method,
        Target(suite, benchmark, data, tasks, backbone, overrides or {}, limit, stage_a),
        Workplace(
            files.data_root(data_root),
            out,
            workers[0] if workers else device,
            skip_missing,
            dry_run,
            validated(Execution, choices, "option"),
            remote=launcher == "slurm",
        ),
        seeds,
        settings or {},
        read_tuning_log(Path(tuned)) if tuned else None,
        reference,
        SnapshotPolicy(snapshot_seconds, snapshot_steps, keep_checkpoints),
        tensorboard,
        typed,
    )
    if tensorboard:
        require_tensorboard()
    if workers or launcher == "slurm":
        order.require_portable("--devices" if workers else "--launcher")
    if launcher == "slurm" and not dry_run:
        require_slurm(slurm or {})
    with quiet() if distributed.follows_under_torchrun() else nullcontext():
        plan = order.plan()
        plan.check()
        planned = overview(plan, "Slurm" if launcher == "slurm" else ", ".join(workers))
        if dry_run:
            return Report(planned)
        log.info("%s", planned.summary)
        record_plan(out, [spec.status for spec in plan.specs])
        if launcher == "slurm":
            if submitted := submit(order, plan.specs, slurm or {}):
                return Report(planned, submitted=submitted)
        elif workers:
            run_on_devices(order, workers)
        # After other processes, this only gathers their results, and finishes what a dead one left.
        with (
            quiet()
            if workers and all(spec.state() in ("done", "to retry") for spec in plan.specs)
            else nullcontext()
        ):
            results = order.carry_out(plan, plan.specs)
    if distributed.follows_under_torchrun():
        return Report(planned, results)
    return _report(plan, planned, results)


def _check_placement(device: str | None, devices: object, launcher: str, slurm: object) -> None:
    if launcher not in LAUNCHERS:
        raise unknown_name("launcher", launcher, LAUNCHERS)
    if slurm and launcher != "slurm":
        raise InputError("--slurm goes with --launcher slurm.")
    if devices is not None and device is not None:
        raise InputError("Give --device or --devices, not both.")
    if (devices is not None) + (launcher == "slurm") + distributed.under_torchrun() > 1:
        raise InputError("--devices, --launcher slurm and torchrun each spread the work. Use one of them.")


def _report(plan: Plan, planned: PlanOverview, results: list[Result]) -> Report:
    stored, page = publish(plan.workplace.out)
    of_probes = {spec.id for spec in plan.specs if isinstance(spec.setup, ProbeSetup)}
    ranked = [result for result in results if result.id not in of_probes]
    folders = {spec.id: spec.folder for spec in plan.specs}
    return Report(
        planned,
        results,
        [folders[result.id] for result in results],
        [ranking for ranking in rank(stored) if ranking.shows(ranked)],
        page,
        [found for found in compare_strategies(stored) if found.shows(results)],
        [found for found in summarise_probe_suites(stored) if found.shows(results)],
    )
