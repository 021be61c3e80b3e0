"""`clbench.run`."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, fields
from functools import wraps
from inspect import signature
from pathlib import Path
from typing import ParamSpec

from clbench.api.command import command
from clbench.errors import unknown_name
from clbench.files import write_text
from clbench.launch import local, slurm
from clbench.launch.publishing import publish
from clbench.leaderboard.export import as_latex
from clbench.leaderboard.pages import require_own
from clbench.leaderboard.paper import paper_table
from clbench.leaderboard.table import Table, slug
from clbench.learning import distributed
from clbench.learning.journal import require_tensorboard
from clbench.names import listed
from clbench.progress import quiet, show_messages
from clbench.results.pretraining import Comparison, compare_strategies
from clbench.results.probes import SuiteSummary, summarise_probe_suites
from clbench.results.ranking import Ranking, rank
from clbench.results.schema import Result
from clbench.results.status import record_plan
from clbench.runner.execute import carry_out
from clbench.runner.hardware import choose_threads, with_threads
from clbench.runner.overview import PlanOverview, overview
from clbench.runner.plan import Plan, plan_runs
from clbench.runner.pretraining_setup import ProbeSetup
from clbench.runner.request import RunRequest

LAUNCHERS = {"local": local, "slurm": slurm}

Arguments = ParamSpec("Arguments")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Report:
    """What one call of `run` planned and found."""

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
    table: Table | None = None
    """Of this command's runs, after a grid or with several backbones."""
    table_file: Path | None = None
    """That table in LaTeX."""

    @property
    def failed(self) -> list[Result]:
        return [result for result in self.results if result.status == "failed"]


def _with_arguments_of(
    request_type: Callable[Arguments, RunRequest],
) -> Callable[[Callable[[RunRequest], Report]], Callable[Arguments, Report]]:
    """So that each option is declared once, and editors and `help` still show them all."""

    def decorate(function: Callable[[RunRequest], Report]) -> Callable[Arguments, Report]:
        @wraps(function)
        def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Report:
            return function(request_type(*arguments, **options))

        vars(call)["__signature__"] = signature(request_type).replace(return_annotation=Report)
        return call

    return decorate


@_with_arguments_of(RunRequest)
def run(request: RunRequest) -> Report:
    """Run methods on benchmarks, continuing whatever an earlier call left, and render the leaderboard.

    The arguments are the options of `clbench run`. Bad input raises `InputError` before any training.
    A run that fails does not raise: it is in `Report.failed`.
    """
    request.command = command(
        "run", {option.name: getattr(request, option.name) for option in fields(request)}
    )
    show_messages()
    if request.launcher not in LAUNCHERS:
        raise unknown_name("launcher", request.launcher, LAUNCHERS)
    launcher = LAUNCHERS[request.launcher]
    launcher.require(request)
    require_own(request.out_folder / "site")
    if request.tensorboard:
        require_tensorboard()
    with quiet() if distributed.follows_under_torchrun() else nullcontext():
        plan = plan_runs(request)
        with with_threads(choose_threads(plan.device)):
            plan.check()
        planned = overview(plan)
        if request.dry_run:
            return Report(planned)
        log.info("%s", planned.summary)
        record_plan(request.out_folder, [spec.status for spec in plan.specs])
        if submitted := launcher.launch(request, plan.specs):
            return Report(planned, submitted=submitted)
        # After other processes, this only gathers their results, and finishes what a dead one left.
        gathers = request.workers and all(spec.state() in ("done", "to retry") for spec in plan.specs)
        with quiet() if gathers else nullcontext():
            results = carry_out(plan, plan.specs)
    if distributed.follows_under_torchrun():
        return Report(planned, results)
    return _report(plan, planned, results)


def _report(plan: Plan, planned: PlanOverview, results: list[Result]) -> Report:
    stored, page = publish(plan.request.out_folder)
    of_probes = {spec.id for spec in plan.specs if isinstance(spec.setup, ProbeSetup)}
    ranked = [result for result in results if result.id not in of_probes]
    folders = {spec.id: spec.folder for spec in plan.specs}
    rankings = [ranking for ranking in rank(stored) if ranking.shows(ranked)]
    table, table_file = _own_table(plan.request, rankings, {result.id for result in ranked})
    return Report(
        planned,
        results,
        [folders[result.id] for result in results],
        rankings,
        page,
        [found for found in compare_strategies(stored) if found.shows(results)],
        [found for found in summarise_probe_suites(stored) if found.shows(results)],
        table=table,
        table_file=table_file,
    )


def _own_table(
    request: RunRequest, rankings: list[Ranking], ids: set[str]
) -> tuple[Table | None, Path | None]:
    own = [ranking.only(lambda entry: any(run.id in ids for run in entry.runs)) for ranking in rankings]
    own = [ranking for ranking in own if ranking.entries]
    keys = [*(request.grid or {}), *["backbone"] * (len(listed(request.backbone)) > 1)]
    if not (own and keys):
        return None, None
    methods = dict.fromkeys(entry.runs[0].method for ranking in own for entry in ranking.entries)
    benchmarks = dict.fromkeys(ranking.example.benchmark for ranking in own)
    table = paper_table(own, name=slug("-".join([*methods, "on", *benchmarks, "by", *keys])))
    path = request.out_folder / "tables" / f"{table.name}.tex"
    write_text(path, as_latex(table), durable=False)
    return table, path
