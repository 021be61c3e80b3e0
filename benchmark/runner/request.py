"""What the user asked for, resolved from names to benchmarks and methods."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clbench.backbones.catalog import describe_backbone
from clbench.errors import InputError, raise_together, unknown_name
from clbench.plugins.loader import LoadedMethod, MethodName, load_method
from clbench.protocol.benchmark import Benchmark
from clbench.protocol.registry import find_benchmark, find_suite, own_data_benchmark
from clbench.protocol.settings import MAX_SEED, setting_fields
from clbench.protocol.stages import PROBE_PREFIX, Stages
from clbench.runner.pretraining_setup import PretrainingSetup, ProbeSetup
from clbench.runner.setup import Setup


class Problems(list[str]):
    """Gathers bad input, so that all of it is reported at once."""

    @contextmanager
    def gathering(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.append(str(error))

    def raise_any(self) -> None:
        raise_together(self)


@dataclass(frozen=True)
class Target:
    """The benchmarks to work on. Give one of `suite`, `benchmark` and `data`."""

    suite: str | None = None
    benchmark: str | Path | Benchmark | None = None
    data: str | Path | None = None
    tasks: int | None = None
    backbone: str | Path | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    limit: int | None = None
    stage_a: str | Path | None = None

    def setups(self) -> list[Setup]:
        if self.limit is not None and not (isinstance(self.limit, int) and self.limit >= 1):
            raise InputError(f"--limit must be a whole number, 1 or more, not {self.limit!r}.")
        return [self._setup(benchmark) for benchmark in self._benchmarks()]

    def _benchmarks(self) -> list[Benchmark]:
        if sum(choice is not None for choice in (self.suite, self.benchmark, self.data)) != 1:
            raise InputError("Give exactly one of --suite, --benchmark and --data, as in --suite demo.")
        if self.data is not None:
            if self.tasks is None:
                raise InputError("--data needs --tasks: the number of tasks to split the classes into.")
            return [own_data_benchmark(Path(self.data), self.tasks)]
        if self.tasks is not None:
            raise InputError(
                f"--tasks goes with --data. To change a benchmark's, use --override tasks={self.tasks}."
            )
        return find_suite(self.suite) if self.suite is not None else [find_benchmark(self.benchmark or "")]

    def _setup(self, benchmark: Benchmark) -> Setup:
        name = str(self.backbone or benchmark.backbone)
        if benchmark.stages is not None:
            return self._pretraining(benchmark, benchmark.stages, name)
        if self.stage_a is not None:
            raise InputError(f"{benchmark.name} has no stage A. To start from your weights, use --backbone.")
        return Setup(*self._changed(benchmark, self.overrides), name, describe_backbone(name), self.limit)

    def _changed(self, benchmark: Benchmark, given: Mapping[str, Any]) -> tuple[Benchmark, dict[str, Any]]:
        benchmark, overrides = benchmark.overridden(given)
        if self.limit is not None:
            overrides["limit"] = self.limit
        if self.data is not None:
            overrides["data"] = "own"
        return benchmark, overrides

    def _pretraining(self, benchmark: Benchmark, stages: Stages, name: str) -> PretrainingSetup:
        info = describe_backbone(name)
        if info.origin != "seed":
            raise InputError(
                f"Pretraining starts from random weights, and {info.name} has trained ones. Name an "
                "architecture, as in --backbone resnet50.random. Weights to start from go to --stage-a."
            )
        of_stages = {key: value for key, value in self.overrides.items() if key in stages.protocol()}
        rest = {key: value for key, value in self.overrides.items() if key not in of_stages}
        of_probes = {key: rest.pop(key) for key in list(rest) if key.startswith(PROBE_PREFIX)}
        stages = stages.overridden(of_stages)
        if self.stage_a is not None and "stage_a_epochs" in of_stages:
            raise InputError("A supplied stage A is not trained. Drop --stage-a or stage_a_epochs.")
        probes = [
            ProbeSetup(*self._probe(probe, stages, of_probes), name, info, self.limit)
            for probe in dict.fromkeys(stages.probes)
        ]
        return PretrainingSetup(
            *self._changed(benchmark, rest),
            backbone_name=name,
            backbone_info=info,
            limit=self.limit,
            probes=probes,
            stages=stages,
            stage_a_name=None if self.stage_a is None else str(self.stage_a),
        )

    def _probe(self, name: str, stages: Stages, given: Mapping[str, Any]) -> tuple[Benchmark, dict[str, Any]]:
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
        probe, overrides = self._changed(probe, changes)
        if stages.probe.seeds and set(stages.probe.seeds) != set(probe.seeds):
            overrides["seeds"] = sorted(set(stages.probe.seeds))
            probe = probe.model_copy(update={"seeds": tuple(overrides["seeds"])})
        return probe, overrides


def load_methods(names: MethodName | Sequence[MethodName], problems: Problems) -> list[LoadedMethod]:
    if isinstance(names, str) and not Path(names).exists():
        names = [name.strip() for name in names.split(",") if name.strip()]
    elif isinstance(names, str | Path | type):
        names = [names]
    if not names:
        problems.append("Give --method at least one name. See `clbench list methods`.")
    loaded: dict[str, LoadedMethod] = {}
    for name in dict.fromkeys(names):
        with problems.gathering():
            method = load_method(name)
            if loaded.setdefault(method.name, method).fingerprint != method.fingerprint:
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
    text = (
        str(seeds) if isinstance(seeds, str) or not isinstance(seeds, Iterable) else " ".join(map(str, seeds))
    )
    words = text.replace(",", " ").split()
    if not words or not all(word.isdecimal() and int(word) <= MAX_SEED for word in words):
        raise InputError(
            f"Seeds are whole numbers from 0 to {MAX_SEED}, as in --seeds 1993,1996; got {seeds!r}."
        )
    return tuple(dict.fromkeys(map(int, words)))
