"""Reads what earlier releases stored. The rest of the code knows only today's formats.

Format 1 hashed a benchmark's scratch recipe and a built-in method's source into each run's id. Such a run
keeps that id, because its folder, its probes and its entry's manifest all name it.
"""

import json
import re
from collections.abc import Iterator
from functools import cache
from itertools import product
from pathlib import Path

from clbench.files import fingerprint
from clbench.protocol.benchmark import Benchmark
from clbench.protocol.scenarios.base import SCENARIOS
from clbench.protocol.splits import seeded_order
from clbench.results.identity import decisive_fields, run_id
from clbench.results.schema import Result, RunIdentity

_FORMAT_1 = json.loads((Path(__file__).parent / "format_1.json").read_bytes())
_SCRATCH_VERSION_1 = {"epochs": 300, "warmup": 0.0167}


def migrated(result: Result) -> Result:
    """With the fields that its format lacked."""
    if "id_format" in result.model_fields_set:
        return result
    is_seeded = result.split.class_order == seeded_order(len(result.class_order), result.seed)
    return result.model_copy(
        update={
            "id_format": 1,
            "built_in": result.fingerprints.method[:8] in _FORMAT_1["built_in_fingerprints"],
            "fixed_order": SCENARIOS[result.scenario].by_domain or not is_seeded,
            "known_fault": _known_fault(result),
            "scope": _scope(result),
            "own_data": "unknown" if result.overrides.get("data") == "own" else "",
        }
    )


def _known_fault(run: Result) -> str:
    """Faults that reach only some runs. Raising a version would have the sound ones trained again too."""
    if run.config.get("align.logit_norm") == "per-task" and 1 in run.task_sizes and len(run.task_sizes) > 1:
        return "its alignment failed on a task of one class"
    is_plugin = run.fingerprints.method[:8] not in _FORMAT_1["built_in_fingerprints"]
    of_first_release = "versions" not in run.model_fields_set
    if of_first_release and is_plugin and run.config.get("backbone_lr") == 0:
        return "it may have been scored on stale features"
    return ""


def _scope(result: Result) -> str:
    counts = (re.match(r"Tested on (\d+) of its (\d+) classes", note) for note in result.notes)
    found = next(filter(None, counts), None)
    return f"{found[1]} of {found[2]} classes only" if found and found[1] != found[2] else ""


def stored_id(run: RunIdentity) -> str:
    """The id in the name of its folder."""
    if run.id_format != 1:
        return run_id(run)
    fields = decisive_fields(run.model_copy(update={"known_fault": ""}))
    return fingerprint(fields | {"fingerprints": run.fingerprints.model_dump()})[:16]


def as_begun(run: RunIdentity, benchmark: Benchmark, folders: Path) -> RunIdentity:
    """The identity under which the run has begun or finished in one of `folders`, if an earlier one."""
    by_id = {folder.name.rpartition("-")[2]: folder for folder in folders.glob(f"seed{run.seed}-*")}
    if not by_id or run_id(run) in by_id:
        return run
    files = {key: file for key, folder in by_id.items() if (file := folder / "result.json").is_file()}
    finished = {key: result for key, file in files.items() if (result := _read(file))}
    # A finished run tells its own fingerprint, so it is found even if the scratch recipe was edited since.
    for protocol in {
        *format_1_protocols(benchmark),
        *(each.fingerprints.benchmark for each in finished.values()),
    }:
        fingerprints = run.fingerprints.model_copy(update={"benchmark": protocol})
        earlier = run.model_copy(update={"id_format": 1, "fingerprints": fingerprints})
        if (key := stored_id(earlier)) in by_id and not (key in finished and finished[key].known_fault):
            return earlier
    return run


def ran_protocol(run: RunIdentity, benchmark: Benchmark) -> bool:
    known = format_1_protocols(benchmark) if run.id_format == 1 else [benchmark.fingerprint]
    return run.fingerprints.benchmark in known


def format_1_protocols(benchmark: Benchmark) -> Iterator[str]:
    """The fingerprints that it may have had. A user's file can inherit any part of a changed recipe."""
    for_backbones = [(each.architecture, each.scratch) for each in benchmark.backbone_recipes if each.scratch]
    for choice in product(*([{}, {key: value}] for key, value in _SCRATCH_VERSION_1.items())):
        scratch = benchmark.scratch | {key: value for part in choice for key, value in part.items()}
        yield fingerprint(
            [benchmark.scenario, benchmark.hashed_protocol(), benchmark.reference, scratch, for_backbones]
        )


@cache
def _read(result_file: Path) -> Result | None:
    try:
        return migrated(Result.model_validate_json(result_file.read_bytes()))
    except (OSError, ValueError):
        return None
