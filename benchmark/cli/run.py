"""`clbench run`."""

from pathlib import Path
from typing import Annotated

import typer

import clbench
from clbench.cli import options


def run(
    method: options.OptionalMethods = None,
    suite: options.Suite = None,
    benchmark: options.Benchmark = None,
    data: options.Data = None,
    tasks: options.Tasks = None,
    by_domain: options.ByDomain = False,
    backbone: options.Backbone = None,
    stage_a: Annotated[
        str | None, typer.Option(help="In pretraining: a stage A run's folder, or weights, to start from.")
    ] = None,
    seeds: options.Seeds = None,
    settings: options.Settings = None,
    grid: options.Grid = None,
    continue_from: options.ContinueFrom = None,
    trust_code: options.TrustCode = False,
    save_model: options.SaveModel = None,
    overrides: options.Overrides = None,
    limit: options.Limit = None,
    data_root: options.DataRoot = None,
    out: options.Out = Path("runs"),
    device: options.Device = None,
    devices: options.Devices = None,
    launcher: options.Launcher = "local",
    slurm: options.Slurm = None,
    precision: options.Precision = "auto",
    micro_batch: options.MicroBatch = None,
    deterministic: options.Deterministic = False,
    compile: options.Compile = "auto",
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Also write TensorBoard logs.")] = False,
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
    report = clbench.run(**options.for_python(locals()))
    from clbench.cli.report import print_plan, print_report

    if dry_run:
        print_plan(report.plan)
        return
    if report.submitted:
        arrays = dict.fromkeys(job.partition("_")[0] for job in report.submitted)
        print(
            f"Submitted {len(report.submitted)} Slurm jobs, as {', '.join(arrays)}. "
            f"Follow them with: clbench status {out}"
        )
    elif report.page:
        print_report(report, is_grid=bool(grid))
    if report.failed:
        raise typer.Exit(1)
