"""Reads what earlier releases stored. The rest of the code knows only today's formats.

Format 1 hashed a benchmark's scratch recipe and a built-in method's source into each run's id. Such a run
keeps that id, because its folder, its probes and its entry's manifest all name it.
"""

import json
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
        }
    )


def stored_id(run: RunIdentity) -> str:
    """The id in the name of its folder."""
    if run.id_format != 1:
        return run_id(run)
    return fingerprint(decisive_fields(run) | {"fingerprints": run.fingerprints.model_dump()})[:16]


def as_begun(run: RunIdentity, benchmark: Benchmark, folders: Path) -> RunIdentity:
    """The identity under which the run has begun or finished in one of `folders`, if an earlier one."""
    by_id = {folder.name.rpartition("-")[2]: folder for folder in folders.glob(f"seed{run.seed}-*")}
    if not by_id or run_id(run) in by_id:
        return run
    # A finished run tells its own fingerprint, so it is found even if the scratch recipe was edited since.
    results = (file for folder in by_id.values() if (file := folder / "result.json").is_file())
    for protocol in {*format_1_protocols(benchmark), *map(_stated_protocol, results)}:
        fingerprints = run.fingerprints.model_copy(update={"benchmark": protocol})
        earlier = run.model_copy(update={"id_format": 1, "fingerprints": fingerprints})
        if stored_id(earlier) in by_id:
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
def _stated_protocol(result_file: Path) -> str:
    try:
        return str(json.loads(result_file.read_bytes())["fingerprints"]["benchmark"])
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return ""
