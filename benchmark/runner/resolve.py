"""From the names in a request to its benchmarks, methods and seeds."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from clbench.backbones.catalog import describe_backbone
from clbench.data.locate import domains_of
from clbench.errors import InputError, Problems, unknown_name
from clbench.learning.method import Need
from clbench.names import listed
from clbench.plugins.loader import LoadedMethod, MethodName, load_method
from clbench.progress import quiet
from clbench.protocol.benchmark import Benchmark
from clbench.protocol.registry import find_benchmark, find_suite, own_data_benchmark
from clbench.protocol.settings import MAX_SEED, MAX_SEEDS, setting_fields
from clbench.protocol.stages import PROBE_PREFIX, Stages
from clbench.runner.pretraining_setup import PretrainingSetup, ProbeSetup
from clbench.runner.request import RunRequest
from clbench.runner.setup import Setup

log = logging.getLogger(__name__)


def setups_of(request: RunRequest, methods: Sequence[LoadedMethod] = ()) -> list[Setup]:
    setups = []
    needing = frozenset(method.name for method in methods if Need.VIT in method.cls.needs)
    others = frozenset(method.name for method in methods) - needing
    for benchmark in _benchmarks(request):
        if not (needing and benchmark.for_vits) or request.backbone:
            backbones = listed(request.backbone) or [benchmark.backbone]
            setups += [_setup(request, benchmark, str(backbone)) for backbone in backbones]
            continue
        advice = f" To compare all methods there, use --benchmark {benchmark.for_vits}." if others else ""
        log.info(
            "%s needs a ViT, so it runs on %s.%s", ", ".join(sorted(needing)), benchmark.for_vits, advice
        )
        for each, names in ((benchmark, others), (find_benchmark(benchmark.for_vits), needing)):
            if names:
                setups.append(replace(_setup(request, each, each.backbone), only_for=names))
    # A short name and a full one can stand for the same backbone, and suites share benchmarks.
    return list(
        {(repr(each.benchmark), repr(each.backbone_info), each.only_for): each for each in setups}.values()
    )


def _benchmarks(request: RunRequest) -> list[Benchmark]:
    if sum(bool(listed(choice)) for choice in (request.suite, request.benchmark, request.data)) != 1:
        raise InputError("Give exactly one of --suite, --benchmark and --data, as in --suite demo.")
    if request.by_domain:
        if request.data is None or request.tasks is not None:
            raise InputError(
                "--by-domain goes with --data, and makes one task of each domain. Give no --tasks."
            )
        with quiet():  # The run reads the data again, and reports on it then.
            domains = domains_of(str(Path(request.data).expanduser().absolute()))
        return [own_data_benchmark(Path(request.data), len(domains), by_domain=True)]
    if request.data is not None:
        if request.tasks is None:
            raise InputError(
                "--data needs --tasks: the number of tasks to split the classes into. "
                "For domains, give --by-domain."
            )
        return [own_data_benchmark(Path(request.data), request.tasks)]
    if request.tasks is not None:
        raise InputError(
            f"--tasks goes with --data. To change a benchmark's, use --override tasks={request.tasks}."
        )
    of_suites = [member for suite in listed(request.suite) for member in find_suite(suite)]
    return of_suites + [find_benchmark(name) for name in listed(request.benchmark)]


def _setup(request: RunRequest, benchmark: Benchmark, name: str) -> Setup:
    setup = _new_setup(request, benchmark, name)
    files = (each for each in listed(request.benchmark) if not isinstance(each, Benchmark))
    given = {
        "benchmark": next((each for each in files if find_benchmark(each) == benchmark), None),
        "backbone": name if request.backbone else None,
        "data": request.data,
        "stage_a": request.stage_a,
    }
    setup.given = {key: str(value) for key, value in given.items() if value is not None}
    return setup


def _new_setup(request: RunRequest, benchmark: Benchmark, name: str) -> Setup:
    if benchmark.stages is not None:
        return _pretraining(request, benchmark, benchmark.stages, name)
    if request.stage_a is not None:
        raise InputError(f"{benchmark.name} has no stage A. To start from your weights, use --backbone.")
    return Setup(
        *_changed(request, benchmark, request.overrides or {}), name, describe_backbone(name), request.limit
    )


def _changed(
    request: RunRequest, benchmark: Benchmark, given: Mapping[str, Any]
) -> tuple[Benchmark, dict[str, Any]]:
    benchmark, overrides = benchmark.overridden(given)
    if request.limit is not None:
        overrides["limit"] = request.limit
    if request.data is not None:
        overrides["data"] = "own"
    return benchmark, overrides


def _pretraining(request: RunRequest, benchmark: Benchmark, stages: Stages, name: str) -> PretrainingSetup:
    info = describe_backbone(name)
    if info.origin != "seed":
        raise InputError(
            f"Pretraining starts from random weights, and {info.name} has trained ones. Name an "
            "architecture, as in --backbone resnet50.random. Weights to start from go to --stage-a."
        )
    given = request.overrides or {}
    of_stages = {key: value for key, value in given.items() if key in stages.protocol()}
    rest = {key: value for key, value in given.items() if key not in of_stages}
    of_probes = {key: rest.pop(key) for key in list(rest) if key.startswith(PROBE_PREFIX)}
    stages = stages.overridden(of_stages)
    if request.stage_a is not None and "stage_a_epochs" in of_stages:
        raise InputError("A supplied stage A is not trained. Drop --stage-a or stage_a_epochs.")
    probes = [
        ProbeSetup(
            *_probe(request, probe, stages, of_probes),
            name,
            info,
            request.limit,
            given={"benchmark": probe, "backbone": name},
        )
        for probe in dict.fromkeys(stages.probes)
    ]
    return PretrainingSetup(
        *_changed(request, benchmark, rest),
        backbone_name=name,
        backbone_info=info,
        limit=request.limit,
        probes=probes,
        stages=stages,
        stage_a_name=None if request.stage_a is None else str(request.stage_a),
    )


def _probe(
    request: RunRequest, name: str, stages: Stages, given: Mapping[str, Any]
) -> tuple[Benchmark, dict[str, Any]]:
    probe = find_benchmark(name)
    if probe.scenario != "probe":
        raise InputError(
            f'{name} cannot be a probe: it lacks scenario = "probe". See `clbench list benchmarks`.'
        )
    known = [PROBE_PREFIX + key for key in probe.protocol()]
    for key in given.keys() - known:
        raise unknown_name("--override key", key, [*known, *stages.protocol()])
    changes = {key.removeprefix(PROBE_PREFIX): value for key, value in given.items()}
    if stages.probe.epochs:
        changes["scratch_epochs"] = stages.probe.epochs
    probe, overrides = _changed(request, probe, changes)
    if stages.probe.seeds and set(stages.probe.seeds) != set(probe.seeds):
        overrides["seeds"] = sorted(set(stages.probe.seeds))
        probe = probe.model_copy(update={"seeds": tuple(overrides["seeds"])})
    return probe, overrides


def load_methods(names: MethodName | Sequence[MethodName], problems: Problems) -> list[LoadedMethod]:
    if not listed(names):
        problems.append("Give --method at least one name. See `clbench list methods`.")
    loaded: dict[str, LoadedMethod] = {}
    for name in listed(names):
        with problems.gathering():
            method = load_method(name)
            first = loaded.setdefault(method.name, method)
            if first.fingerprint == method.fingerprint and first.versions != method.versions:
                raise InputError(f"{method.name} is given in two versions. Run each with its own command.")
            if (first.fingerprint, first.inputs) != (method.fingerprint, method.inputs):
                raise InputError(f"Two different methods are both named {method.name!r}. Rename one.")
    return list(loaded.values())


def check_setting_keys(methods: Sequence[LoadedMethod], keys: Sequence[str], problems: Problems) -> None:
    """A key applies to each method that has it, and is an error only if none does."""
    known = {key for method in methods for key in setting_fields(method.cls.Config)}
    names = ", ".join(method.name for method in methods)
    for key in keys:
        if key in known:
            continue
        near = [name for name in known if name.endswith((f".{key}", f"_{key}"))]
        if (
            key
            in Benchmark(name="any", dataset="", tasks=1, backbone="").protocol()
            | Stages(budgets=(2,)).protocol()
        ):
            problems.append(f"{key!r} is fixed by the benchmark, not a setting. Use --override {key}=VALUE.")
        elif near:
            problems.append(
                f"Unknown setting {key!r} for {names}. Did you mean {' or '.join(map(repr, sorted(near)))}?"
            )
        else:
            hint = f"These are the settings of {names}." if known else f"{names} has no settings."
            problems.append(str(unknown_name("setting", key, known, hint)))


def parse_seeds(seeds: str | int | Sequence[int] | None) -> tuple[int, ...] | None:
    if seeds is None:
        return None
    given = [seeds] if isinstance(seeds, str) or not isinstance(seeds, Iterable) else seeds
    text = " ".join(map(str, islice(given, MAX_SEEDS + 1)))
    words = text.replace(",", " ").split()
    if len(words) > MAX_SEEDS:
        raise InputError(f"One command takes at most {MAX_SEEDS:,} seeds. Divide them among several.")
    if not words or not all(word.isdecimal() and float(word) <= MAX_SEED for word in words):
        raise InputError(
            f"Seeds are whole numbers from 0 to {MAX_SEED}, as in --seeds 1993,1996; got {text[:100]!r}."
        )
    return tuple(dict.fromkeys(int(float(word)) for word in words))
