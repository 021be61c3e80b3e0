"""The command that gives one row again: its method alone, on all its seeds."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from clbench.plugins.registry import versioned_name
from clbench.protocol.benchmark import Benchmark
from clbench.results.schema import Result

_NOT_OVERRIDES = ("limit", "data", "stage_a", "continues")
_CONTINUING = "continual"


def row_command(runs: Sequence[Result], registered: Mapping[str, Benchmark], *, has_reference: bool) -> str:
    """Where a result does not say how a file was given, a name in capitals stands for it."""
    run = runs[0]
    if "continues" in run.overrides:
        options: list[tuple[str, Any]] = [
            ("continue_from", run.request.get("continue_from", "RUN")),
            ("data", run.request.get("data", "DATA")),
        ]
    else:
        options = [("method", _method(run)), *_data(run, registered), *_backbone(run, registered)]
        options.append(("seeds", [each.seed for each in runs]))
    if "stage_a" in run.overrides:
        options.append(("stage_a", run.request.get("stage_a", "RUN")))
    options += [("set", f"{key}={_text(value)}") for key, value in _settings(run).items()]
    options += [("override", f"{key}={_text(value)}") for key, value in _overrides(run).items()]
    options += [("limit", run.overrides["limit"])] if "limit" in run.overrides else []
    options += run.execution.items()
    options.append(("no_reference", not (has_reference or run.stage or "continues" in run.overrides)))
    words = ["clbench", "run"]
    for key, value in options:
        flag = "--" + key.replace("_", "-")
        if value is not False:
            words += [flag] if value is True else [flag, _text(value)]
    return shlex.join(words)


def _method(run: Result) -> str:
    if run.stage and run.stage.is_stage_a:
        # Stage A is trained for the sake of a strategy that continues it.
        return run.request.get("method", _CONTINUING)
    if run.built_in:
        return versioned_name(run.method, run.versions)
    base, plus, add_ons = run.method.partition("+")
    stem, colon, attribute = base.partition(":")
    if run.origin.entry:
        return f"submissions/{run.origin.entry}/method.py{colon}{attribute}{plus}{add_ons}"
    return run.request.get("method", f"{stem}.py{colon}{attribute}{plus}{add_ons}")


def _data(run: Result, registered: Mapping[str, Benchmark]) -> list[tuple[str, Any]]:
    if run.overrides.get("data") != "own":
        file = run.request.get("benchmark", f"{run.benchmark}.toml")
        return [("benchmark", run.benchmark if run.benchmark in registered else file)]
    tasks = ("by_domain", True) if run.domains else ("tasks", run.benchmark.rpartition("-")[2])
    return [("data", run.request.get("data", "DATA")), tasks]


def _backbone(run: Result, registered: Mapping[str, Benchmark]) -> list[tuple[str, Any]]:
    if "backbone" in run.request:
        return [("backbone", run.request["backbone"])]
    benchmark = registered.get(run.benchmark)
    if run.request or (benchmark and benchmark.backbone == run.backbone):
        return []
    is_ours = run.architecture.startswith(("tiny-", "small-"))
    return [("backbone", run.architecture if is_ours else run.backbone)]


def _settings(run: Result) -> dict[str, Any]:
    settings = {key: value for key, value in run.changed_settings.items() if not key.endswith("_listing")}
    if run.stage and run.config.get("objective", "supervised") != "supervised":
        settings["objective"] = run.config["objective"]
    return settings


def _overrides(run: Result) -> dict[str, Any]:
    overrides = {key: value for key, value in run.overrides.items() if key not in _NOT_OVERRIDES}
    return overrides | ({"budgets": run.stage.budget} if run.stage and not run.stage.is_stage_a else {})


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_text, value))
    return str(value).lower() if isinstance(value, bool | None) else str(value)
