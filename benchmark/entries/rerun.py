"""Trains an entry's runs again, and compares. This executes the entry's plug-in."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from clbench.entries.rescore import older_version
from clbench.entries.verify import Verification
from clbench.errors import InputError
from clbench.protocol.registry import benchmarks
from clbench.results.ranking import label_of, settings_in_use
from clbench.results.schema import PLUGIN_FILE, Result
from clbench.runner.command import run

# On other hardware a sweep's trials can diverge at other steps, and kernels can count differently.
COST_TOLERANCE = 0.25
_DECLARED = ("sees", "starts_from", "trains_backbone", "is_reference", "input")
_COSTS = ("train_images", "flops", "state_bytes", "memory_images")


def rerun_entry(
    entry: Verification, tolerance: float, data_root: str | Path | None, device: str | None, out: Path
) -> None:
    """Adds to the entry's problems and remarks."""
    results = {result.id: result for result in entry.results.values()}
    for claimed in results.values():
        title = f"{label_of(claimed)} on {claimed.benchmark}, seed {claimed.seed}"
        if claimed.built_in and (older := older_version(claimed, benchmarks())):
            entry.remarks.append(f"{title} was not rerun, because it is superseded: {older}.")
            continue
        try:
            options = _options(claimed, results, entry)
            report = run(**options, data_root=data_root, device=device, out=out, reference=False)
        except InputError as error:
            entry.problems.append(f"{title} cannot be rerun here. {error}")
            continue
        stage = results[claimed.probe_of] if claimed.probe_of else claimed
        found = {result.id: result for result in report.results}
        again = next(
            (result for result in report.results if _role(result, found) == _role(claimed, results)), None
        )
        if again is None or again.error:
            errors = [result.error for result in report.failed] or [f"{stage.method} gave no such run."]
            entry.problems.append(f"{title} failed when rerun. {errors[0]}")
        elif differences := _differences(claimed, again, tolerance):
            entry.problems.append(
                f"{title}: claimed {claimed.score:.2f}, rerun {again.score:.2f}. "
                f"They differ in {', '.join(differences)}."
            )
        else:
            entry.remarks.append(f"{title}: claimed {claimed.score:.2f}, rerun {again.score:.2f}.")


def _differences(claimed: Result, again: Result, tolerance: float) -> list[str]:
    """All that a ranking or a plot shows. Settings that a later release added are not compared."""
    same = {key: getattr(claimed, key) == getattr(again, key) for key in _DECLARED}
    same |= {key: again.config.get(key) == value for key, value in settings_in_use(claimed.config).items()}
    same["their images"] = claimed.fingerprints.data == again.fingerprints.data
    same["their weights"] = (
        bool(claimed.probe_of) or claimed.fingerprints.weights == again.fingerprints.weights
    )
    for key in _COSTS:
        same[key] = math.isclose(getattr(claimed.cost, key), getattr(again.cost, key), rel_tol=COST_TOLERANCE)
    theirs, ours = claimed.figures, again.figures
    same |= {key: abs((value or 0) - (ours[key] or 0)) <= tolerance for key, value in theirs.items()}
    return [key for key, agrees in same.items() if not agrees]


def _role(result: Result, results: Mapping[str, Result]) -> object:
    """What tells apart the runs of one command, whatever their ids."""
    stage = result.stage and (result.stage_number, result.stage.budget)
    return result.benchmark, result.seed, stage, result.probe_of and _role(results[result.probe_of], results)


def _options(claimed: Result, results: Mapping[str, Result], entry: Verification) -> dict[str, Any]:
    """A probe comes with its stage, and stage A with a strategy that followed it."""
    main = results[claimed.probe_of] if claimed.probe_of else claimed
    if main.stage and main.stage.is_stage_a:
        followers = (other for other in results.values() if other.stage and other.stage.stage_a == main.id)
        main = next(followers, main)
    overrides = {key: value for key, value in main.overrides.items() if key not in ("limit", "data")}
    settings = {key: value for key, value in main.changed_settings.items() if not key.endswith("_listing")}
    if main.stage:
        overrides |= {
            "budgets": [main.stage.budget],
            "probes": [claimed.benchmark] if claimed.probe_of else [],
        }
        settings |= {key: value for key, value in main.config.items() if key == "objective"}
    if claimed.probe_of:
        own = {key: value for key, value in claimed.overrides.items() if key not in ("limit", "data")}
        own |= {"epochs": own.pop("scratch_epochs")} if "epochs" in claimed.changed_settings else {}
        overrides |= {f"probe.{key}": value for key, value in own.items()} | {
            "probe.method": _spec(claimed, entry)
        }
    stage_a = overrides.pop("stage_a", None)
    return {
        "method": [_spec(main, entry)],
        "benchmark": main.benchmark,
        "backbone": main.backbone,
        "stage_a": stage_a,
        "seeds": main.seed,
        "settings": settings,
        "overrides": overrides,
        "limit": main.overrides.get("limit"),
        **{
            key: main.execution[key]
            for key in ("precision", "micro_batch", "deterministic")
            if key in main.execution
        },
    }


def _spec(result: Result, entry: Verification) -> str:
    plugin, file = entry.manifest and entry.manifest.plugin, entry.folder / PLUGIN_FILE
    base, plus, extensions = result.method.partition("+")
    if not (plugin and plugin.name == base and file.exists()):
        return result.method
    return f"{file}{':' * bool(plugin.attribute)}{plugin.attribute}{plus}{extensions}"
