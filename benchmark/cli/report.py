"""What `clbench run` and `clbench tune` print: results, or in a dry run the plan."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from clbench.cli.output import print_table, show_table
from clbench.leaderboard import pretraining
from clbench.leaderboard.paper import TUNE_INSTEAD
from clbench.leaderboard.rankings import domain_table, ranking_notes, ranking_table, remarks, standings_table
from clbench.protocol.registry import suites
from clbench.results.pretraining import Comparison
from clbench.results.ranking import describe_settings, label_of, settings_in_use
from clbench.results.schema import TuningLog
from clbench.results.standings import Gaps, Standings, standings
from clbench.results.store import MODEL_FILE
from clbench.runner.command import Report
from clbench.runner.dry_run import PlannedRun, PlanOverview

# A terminal has no room for more probes side by side; the page shows them all.
MAX_PROBE_COLUMNS = 4
MAX_FOLDERS = 6
_PAGE_ONLY = (
    "Rank",
    "Learning",
    "ECE",
    "Stored images",
    "Compute",
    "Added state",
    "One prediction",
    "Checked",
)


def print_report(report: Report, *, is_grid: bool = False, is_experiment: bool = False) -> None:
    gaps, only_own = Gaps(), is_grid or is_experiment
    for ranking in [] if only_own else report.rankings:
        print(ranking.title + _custom(ranking.overrides))
        show_table(ranking_table(ranking, gaps=gaps).without(*_PAGE_ONLY))
        print(*ranking_notes(ranking, gaps), "", sep="\n")
        if domains := domain_table(ranking):
            show_table(domains)
            print()
    for suite, found in [] if only_own else _suite_standings(report):
        print(f"{suite} on {found.example.example.backbone}{_custom(found.example.overrides)}")
        show_table(standings_table(found, "", gaps).without(*_PAGE_ONLY, "Time", *found.benchmarks))
        print()
    for summary in report.summaries:
        print(f"{summary.suite} on {summary.backbone}{_custom(summary.overrides)}, relative to scratch")
        show_table(pretraining.suite_table(summary))
        print()
    for comparison in report.comparisons:
        _print_comparison(comparison)
    if report.table:
        show_table(report.table)
        print(report.table.caption)
        if is_grid:
            print(*(note for found in report.rankings for note in remarks(found)), TUNE_INSTEAD, sep="\n")
        print(f"In LaTeX: {report.table_file}\n")
    for result in report.failed:
        print(f"Failed: {result.method} on {result.benchmark}, seed {result.seed}. {result.error}")
    if skipped := len(report.plan.runs) - len(report.results):
        print(f"Not started, because they need a run that failed: {skipped}.")
    _print_folders(report)
    print(f"Leaderboard: {report.page}")


def _suite_standings(report: Report) -> Iterator[tuple[str, Standings]]:
    """Of the suites of several benchmarks that this command ran whole."""
    rankings = [ranking for ranking in report.rankings if ranking.example.kind == "incremental"]
    ran = {ranking.example.benchmark for ranking in rankings}
    for suite in suites().values():
        if len(suite.benchmarks) > 1 and ran.issuperset(suite.benchmarks):
            yield from ((suite.name, found) for found in standings(suite.benchmarks, rankings))


def _print_folders(report: Report) -> None:
    """What `compare`, `predict` and `--continue-from` take."""
    own = [
        (result, folder)
        for result, folder in zip(report.results, report.folders, strict=True)
        if result.status == "complete" and not result.is_shared
    ]
    for result, folder in own[:MAX_FOLDERS]:
        saved = ", with its model" if (folder / MODEL_FILE).is_file() else ""
        print(f"Run of {label_of(result)}{_stage(result.stage_names)}{saved}: {folder}")
    if len(own) > MAX_FOLDERS:
        print(f"And {len(own) - MAX_FOLDERS} more in {os.path.commonpath([folder for _, folder in own])}.")


def _print_comparison(comparison: Comparison) -> None:
    print(comparison.title + _custom(comparison.overrides or ("other budgets" if comparison.custom else "")))
    show_table(pretraining.strategy_table(comparison).without("Sees", "Compute", "Checked"))
    print(*pretraining.strategy_notes(comparison), "", sep="\n")
    for name in comparison.measurements:
        print(f"Probed with {name}")
        show_table(pretraining.group_table(comparison, name))
        if len(comparison.tasks(name)) <= MAX_PROBE_COLUMNS:
            print("\nEach probe's relative score, and in brackets its accuracy")
            show_table(pretraining.task_table(comparison, name))
        print(pretraining.denominator_note(comparison, name), "", sep="\n")


def _custom(overrides: str) -> str:
    return f" (custom: {overrides})" if overrides else ""


def print_search(log: TuningLog) -> None:
    print(
        f"{log.method} on {log.benchmark}" + (f", with {describe_settings(log.fixed)}" if log.fixed else "")
    )
    rows = [
        [describe_settings(trial.settings), "failed" if trial.score is None else f"{trial.score:.1f}"]
        for trial in log.trials
    ]
    print_table(["Trial", "Validation accuracy"], rows, numbers=["Validation accuracy"])
    if log.best is None:
        print("Every trial failed.\n")
        return
    scores = [trial.score for trial in log.trials if trial.score is not None]
    tie = " (the first of a tie)" if scores.count(max(scores)) > 1 else ""
    print(f"Best: {describe_settings(log.best)}{tie}\n")


def print_plan(plan: PlanOverview) -> None:
    pairs = dict.fromkeys((run.benchmark, run.backbone) for run in plan.runs if not run.is_probe)
    for name, backbone in pairs:
        runs = [run for run in plan.runs if (run.benchmark, run.backbone) == (name, backbone)]
        custom = _custom(describe_settings(runs[0].overrides))
        stages = max((", ".join(run.stage_names) for run in runs), key=len)
        parts = f"stages: {stages}" if stages else f"classes per task: {_sizes(runs[0].task_sizes)}"
        print(f"{name} on {backbone}{custom}; {parts}")
        _print_runs(runs)
    if probes := [run for run in plan.runs if run.is_probe]:
        _print_probes(probes)
    print(plan.summary)
    if plan.missing:
        print("\nMissing (a real run first downloads what it can):")
        for problem in plan.missing:
            print("- " + problem.replace("\n", "\n  "))


def _print_runs(runs: Sequence[PlannedRun]) -> None:
    columns = ["Method", "Seed", "Epochs", "Trainings", "Training images", "State"]
    rows, changed = list(map(_plan_row, runs)), _changed_keys(runs)
    if any(changed.values()):
        columns.append("Changes")
        for row, run in zip(rows, runs, strict=True):
            row.append(describe_settings({key: run.config.get(key) for key in changed[_label(run)]}))
    print_table(columns, rows, numbers=columns[1:5])
    _print_configs(runs)


def _changed_keys(runs: Sequence[PlannedRun]) -> dict[str, set[str]]:
    """For each method, the settings that any of its runs changes."""
    keys: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        keys[_label(run)] |= run.changed_settings.keys()
    return keys


def _print_probes(runs: Sequence[PlannedRun]) -> None:
    rows = []
    for benchmark, label in sorted({(run.benchmark, _label(run)) for run in runs}):
        alike = [run for run in runs if (run.benchmark, _label(run)) == (benchmark, label)]
        states = ", ".join(f"{count} {state}" for state, count in Counter(run.state for run in alike).items())
        rows.append([benchmark, label, f"{sum(run.trainings for run in alike):,}", _images(alike), states])
    print("Probes of each of those runs")
    columns = ["Probe", "Method", "Trainings", "Training images", "Runs"]
    print_table(columns, rows, numbers=columns[2:4])
    _print_configs(runs)


def _print_configs(runs: Sequence[PlannedRun]) -> None:
    """The settings that all runs of a method share."""
    for label in dict.fromkeys(map(_label, runs)):
        first, *others = (settings_in_use(run.config) for run in runs if _label(run) == label)
        shared = {
            key: value for key, value in first.items() if all(each.get(key) == value for each in others)
        }
        print(f"  {label}: {describe_settings(shared) or 'no settings'}")
        for note in dict.fromkeys(note for run in runs if _label(run) == label for note in run.notes):
            print(f"    {note}")
    print()


def _plan_row(run: PlannedRun) -> list[str]:
    epochs = str(run.config.get("epochs", ""))
    label = _label(run) if run.is_stage_a else _label(run) + _stage(run.stage_names)
    return [label, str(run.seed), epochs, str(run.trainings), _images([run]), run.state]


def _stage(names: Sequence[str]) -> str:
    return f" in stage {len(names)}" if names else ""


def _images(runs: Sequence[PlannedRun]) -> str:
    known = [run.train_images for run in runs if run.train_images is not None]
    return f"{sum(known):,}" if len(known) == len(runs) else "?"


def _label(run: PlannedRun) -> str:
    if run.is_stage_a:
        return "stage A"
    return f"{run.method} (reference)" if run.is_reference else run.method


def _sizes(sizes: tuple[int, ...] | None) -> str:
    return " + ".join(f"{len(list(same))} x {size}" for size, same in groupby(sizes)) if sizes else "unknown"
