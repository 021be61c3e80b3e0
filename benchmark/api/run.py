"""`clbench.run`."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clbench import files
from clbench.api.command import command
from clbench.errors import InputError
from clbench.leaderboard.site import write_site
from clbench.learning.checkpoints import SnapshotPolicy
from clbench.progress import show_messages
from clbench.protocol.benchmark import Benchmark
from clbench.results.pretraining import Comparison, compare_strategies
from clbench.results.probes import SuiteSummary, summarise_probe_suites
from clbench.results.ranking import Ranking, rank
from clbench.results.schema import Result, TuningLog
from clbench.results.store import find_results
from clbench.results.tuning import read_tuning_log
from clbench.runner.execute import Executor, known_tuning_logs
from clbench.runner.method_loader import MethodName
from clbench.runner.outline import Outline, outline
from clbench.runner.plan import Workplace, add_references, prepare
from clbench.runner.pretraining_setup import ProbeSetup
from clbench.runner.request import Problems, Target, check_setting_keys

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Report:
    plan: Outline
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
    snapshots = SnapshotPolicy(snapshot_seconds, snapshot_steps, keep_checkpoints)
    chosen_log = [read_tuning_log(Path(tuned))] if tuned else []
    given, best = dict(settings or {}), _tuned_settings(chosen_log[0]) if chosen_log else {}
    target = Target(suite, benchmark, data, tasks, backbone, overrides or {}, limit, stage_a)
    workplace = Workplace(files.data_root(data_root), out, device, skip_missing, dry_run)

    plan = prepare(method, target, workplace, [given], seeds)
    tuned_methods = [
        loaded for loaded in plan.methods if any(tuning.is_about(loaded.name) for tuning in chosen_log)
    ]
    if chosen_log and not tuned_methods:
        raise InputError(f"{tuned} tuned {chosen_log[0].method}, which is not among the methods to run.")
    problems = Problems()
    check_setting_keys(tuned_methods, list(best), problems)
    problems.raise_any()
    configured = [(loaded, best | given if loaded in tuned_methods else given) for loaded in plan.methods]
    for setup in plan.setups:
        for seed in plan.seeds_of(setup):
            plan.add_all(setup, configured, seed)
    if reference:
        add_references(plan)
    plan.check()
    planned = outline(plan)
    if dry_run:
        return Report(planned)

    log.info("%s", planned.summary)
    results = Executor(plan.device, typed, snapshots, chosen_log + known_tuning_logs(out)).run_all(plan.jobs)
    stored, unreadable = find_results([out])
    for problem in unreadable:
        log.warning("Left off the leaderboard: %s", problem)
    page = write_site(stored, out / "site")
    of_probes = {job.id for job in plan.jobs if isinstance(job.setup, ProbeSetup)}
    ranked = [result for result in results if result.id not in of_probes]
    rankings = [ranking for ranking in rank(stored) if ranking.shows(ranked)]
    folders = {job.id: job.folder for job in plan.jobs}
    comparisons = [found for found in compare_strategies(stored) if found.shows(results)]
    summaries = [found for found in summarise_probe_suites(stored) if found.shows(results)]
    in_order = [folders[result.id] for result in results]
    return Report(planned, results, in_order, rankings, page, comparisons, summaries)


def _tuned_settings(tuning: TuningLog) -> dict[str, Any]:
    if tuning.best is None:
        raise InputError("Every trial of that tuning log failed, so it has no settings to use. Tune again.")
    return tuning.fixed | tuning.best
