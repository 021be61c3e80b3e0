"""The command that gives one row again: its method alone, on all its seeds."""

import ast
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from clbench.names import listed
from clbench.plugins.registry import built_in_methods, versioned_name
from clbench.protocol.benchmark import Benchmark
from clbench.results.schema import Result

# They name the user's own files, which a result knows only from the command that made it.
_OF_OWN_DATA = ("data", "tasks", "continue_from")
_NOT_OVERRIDES = ("limit", "data", "stage_a", "continues")

_CONTINUING = ("continual", "warm-start")

Typed = Mapping[str, list[str]]


def row_command(runs: Sequence[Result], registered: Mapping[str, Benchmark], *, has_reference: bool) -> str:
    run, typed = runs[0], _typed_options(runs[0].environment.command)
    options: list[tuple[str, Any]] = []
    if _is_probe_of_unknown_file(run, typed, registered):
        options += [(key, listed(typed[key])) for key in ("method", "benchmark", "seeds") if key in typed]
    elif "continues" not in run.overrides:
        options += [
            ("method", _method(run, typed)),
            *_benchmark(run, typed, registered),
            *_backbone(run, typed),
        ]
        options.append(("seeds", [each.seed for each in runs]))
    options += [(key, value) for key in _OF_OWN_DATA for value in typed.get(key, [])[-1:]]
    options += [("stage_a", value) for value in typed.get("stage_a", [])[-1:] if "stage_a" in run.overrides]
    options += [("set", f"{key}={_text(value)}") for key, value in _settings(run).items()]
    options += [("override", f"{key}={_text(value)}") for key, value in _overrides(run).items()]
    options += [("limit", run.overrides["limit"])] if "limit" in run.overrides else []
    options += [*run.execution.items(), ("by_domain", "by_domain" in typed)]
    options.append(("no_reference", not (has_reference or run.stage or "continues" in run.overrides)))
    words = ["clbench", "run"]
    for key, value in options:
        flag = "--" + key.replace("_", "-")
        words += [flag] * value if isinstance(value, bool) else [flag, _text(value)]
    return shlex.join(words)


def _is_probe_of_unknown_file(run: Result, typed: Typed, registered: Mapping[str, Benchmark]) -> bool:
    """A pretraining benchmark names its probes' files, so only the command that made the run finds them."""
    stems = [PurePath(name).stem for name in listed(typed.get("benchmark"))]
    return run.kind == "probe" and bool(stems) and run.benchmark not in (*registered, *stems)


def _method(run: Result, typed: Typed) -> str:
    if run.stage and run.stage.is_stage_a:
        # Stage A is trained for the sake of a strategy that continues it.
        return next((name for name in listed(typed.get("method")) if name in _CONTINUING), _CONTINUING[0])
    base, plus, add_ons = run.method.partition("+")
    if base in built_in_methods():
        return versioned_name(run.method, run.versions)
    stem, colon, attribute = base.partition(":")
    if run.origin.entry:
        return f"submissions/{run.origin.entry}/method.py{colon}{attribute}{plus}{add_ons}"
    given = (name.removesuffix(plus + add_ons) for name in listed(typed.get("method")))
    own = (name for name in given if PurePath(name.removesuffix(colon + attribute)).stem == stem)
    return next(own, f"{stem}.py{colon}{attribute}") + plus + add_ons


def _benchmark(run: Result, typed: Typed, registered: Mapping[str, Benchmark]) -> Iterator[tuple[str, Any]]:
    if "data" not in typed:
        files = [name for name in listed(typed.get("benchmark")) if name.lower().endswith(".toml")]
        own = [name for name in files if PurePath(name).stem == run.benchmark] or files
        yield "benchmark", run.benchmark if run.benchmark in registered or not own else own


def _backbone(run: Result, typed: Typed) -> Iterator[tuple[str, Any]]:
    given = listed(typed.get("backbone"))
    if len(given) > 1:
        of_architecture = [name for name in given if name.partition(".")[0] == run.architecture]
        given = [name for name in given if PurePath(name).name == PurePath(run.backbone).name]
        given = given or (of_architecture if run.starts_from == "random" else []) or [run.backbone]
    yield from (("backbone", name) for name in given[:1])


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


def _typed_options(command: str) -> Typed:
    """Of a command line or a Python call. The text is only parsed."""
    found = defaultdict(list)
    with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
        if command.startswith("clbench."):
            return _arguments(command)
        words = shlex.split(command)
        for word, following in zip(words, [*words[1:], ""], strict=True):
            key, equals, value = word.partition("=")
            if key.startswith("--"):
                found[key[2:].replace("-", "_")].append(value if equals else following)
    return dict(found)


def _arguments(call: str) -> Typed:
    found, node = {}, ast.parse(call, mode="eval").body
    for keyword in node.keywords if isinstance(node, ast.Call) else ():
        with suppress(ValueError, TypeError):
            if value := ast.literal_eval(keyword.value):
                found[str(keyword.arg)] = list(
                    map(str, value if isinstance(value, list | tuple) else [value])
                )
    return found
