"""`clbench run`."""

from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import clbench
from clbench.cli import options
from clbench.cli.output import print_table

if TYPE_CHECKING:
    from clbench.results.ranking import Ranking
    from clbench.runner.outline import Outline, PlannedRun


def run(
    method: options.Methods,
    suite: options.Suite = None,
    benchmark: options.Benchmark = None,
    data: options.Data = None,
    tasks: options.Tasks = None,
    backbone: options.Backbone = None,
    seeds: options.Seeds = None,
    settings: options.Settings = None,
    overrides: options.Overrides = None,
    limit: options.Limit = None,
    data_root: options.DataRoot = None,
    out: options.Out = Path("runs"),
    device: options.Device = None,
    tuned: Annotated[
        Path | None, typer.Option(help="Use the best settings of this `clbench tune` log.")
    ] = None,
    no_reference: Annotated[bool, typer.Option("--no-reference", help="Run no scratch reference.")] = False,
    skip_missing: Annotated[
        bool, typer.Option("--skip-missing", help="Skip benchmarks whose data is not here yet.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and what is missing.")] = False,
    keep_checkpoints: Annotated[
        bool, typer.Option("--keep-checkpoints", help="Keep the state after every task.")
    ] = False,
    snapshot_seconds: Annotated[float, typer.Option(help="Save the training position this often.")] = 60,
    snapshot_steps: Annotated[int | None, typer.Option(help="Also save it after this many steps.")] = None,
) -> None:
    """Run methods on benchmarks. The same command again continues where it stopped."""
    report = clbench.run(
        method,
        suite=suite,
        benchmark=benchmark,
        data=data,
        tasks=tasks,
        backbone=backbone,
        seeds=seeds,
        settings=options.parse_pairs("--set", settings),
        tuned=tuned,
        overrides=options.parse_pairs("--override", overrides),
        limit=limit,
        data_root=data_root,
        out=out,
        device=device,
        reference=not no_reference,
        skip_missing=skip_missing,
        dry_run=dry_run,
        keep_checkpoints=keep_checkpoints,
        snapshot_seconds=snapshot_seconds,
        snapshot_steps=snapshot_steps,
    )
    if dry_run:
        _print_plan(report.plan)
        return
    for ranking in report.rankings:
        _print_ranking(ranking)
    for result in report.failed:
        print(f"Failed: {result.method} on {result.benchmark}, seed {result.seed}. {result.error}")
    print(f"Leaderboard: {report.page}")
    if report.failed:
        raise typer.Exit(1)


def _print_ranking(ranking: "Ranking") -> None:
    from clbench.leaderboard.tables import SCORE_COLUMNS, ranking_notes, ranking_table

    table = ranking_table(ranking)[["Method", *SCORE_COLUMNS, "Seeds", "Time"]]
    print(ranking.title + (f" (custom: {ranking.overrides})" if ranking.example.custom else ""))
    print_table(list(table.columns), table.to_numpy().tolist(), numbers=[*SCORE_COLUMNS, "Time"])
    print(*ranking_notes(ranking), "", sep="\n")


def _print_plan(plan: "Outline") -> None:
    from clbench.results.ranking import describe_settings

    for name in dict.fromkeys(run.benchmark for run in plan.runs):
        runs = [run for run in plan.runs if run.benchmark == name]
        first = runs[0]
        custom = f" (custom: {describe_settings(first.overrides)})" if first.overrides else ""
        print(f"{name} on {first.backbone}{custom}; classes per task: {_sizes(first.task_sizes)}")
        columns = ["Method", "Seed", "Epochs", "Training images", "State"]
        print_table(columns, map(_plan_row, runs), numbers=columns[1:4])
        for label, config in {_label(run): run.config for run in runs}.items():
            print(f"  {label}: {describe_settings(config) or 'no settings'}")
        print()
    print(plan.summary)
    if plan.missing:
        print("\nMissing (a real run first downloads what it can):")
        for problem in plan.missing:
            print("- " + problem.replace("\n", "\n  "))


def _plan_row(run: "PlannedRun") -> list[str]:
    images = "?" if run.train_images is None else f"{run.train_images:,}"
    return [_label(run), str(run.seed), str(run.config.get("epochs", "")), images, run.state]


def _label(run: "PlannedRun") -> str:
    return run.method + " (reference)" * run.is_reference


def _sizes(sizes: tuple[int, ...] | None) -> str:
    return " + ".join(f"{len(list(same))} x {size}" for size, same in groupby(sizes)) if sizes else "unknown"
