"""From a request to the list of runs that carry it out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from clbench.errors import InputError
from clbench.plugins.loader import LoadedMethod, MethodName, load_method
from clbench.protocol.execution import Execution
from clbench.results.identity import reference_key
from clbench.results.shipped import shipped_references
from clbench.runner import preflight
from clbench.runner.environment import choose_device, require_writable
from clbench.runner.hardware import check_execution, start_threads
from clbench.runner.pretraining_plan import find_stage_a, pretraining_jobs
from clbench.runner.pretraining_setup import PretrainingSetup
from clbench.runner.request import Problems, Target, check_setting_keys, load_methods, parse_seeds
from clbench.runner.setup import Setup, with_probes
from clbench.runner.spec import RunSpec, folder_name


@dataclass(frozen=True)
class Workplace:
    """Where the work is done."""

    data_root: Path
    out: Path
    device: str | None = None
    skip_missing: bool = False
    dry_run: bool = False
    execution: Execution = field(default_factory=Execution)
    remote: bool = False
    """The runs go to other machines, whose devices are not known here."""


@dataclass
class Plan:
    workplace: Workplace
    methods: list[LoadedMethod]
    setups: list[Setup]
    seeds: tuple[int, ...] | None
    device: torch.device
    missing: list[str]
    """What a dry run found lacking. A real run raises these instead."""
    specs: list[RunSpec] = field(default_factory=list)

    def seeds_of(self, setup: Setup) -> tuple[int, ...]:
        return self.seeds or setup.benchmark.seeds

    def add(self, setup: Setup, method: LoadedMethod, settings: Mapping[str, Any], seed: int) -> RunSpec:
        self.specs.append(RunSpec(setup, method, setup.configure(method, settings), seed, self.workplace.out))
        return self.specs[-1]

    def add_all(
        self, setup: Setup, methods: Sequence[tuple[LoadedMethod, Mapping[str, Any]]], seed: int
    ) -> None:
        """Each method with its settings, and in pretraining also stage A and the probes."""
        if isinstance(setup, PretrainingSetup):
            self.specs += pretraining_jobs(setup, methods, seed, self.workplace.out)
        else:
            for method, settings in methods:
                self.add(setup, method, settings, seed)

    def is_addressable(self, spec: RunSpec) -> bool:
        """Whether the run's id is known. A dry run decodes images only if it might find finished runs."""
        if spec.setup.located_backbone is None or spec.setup.located_data is None:
            return False
        if spec.requires is not None:
            return self.is_addressable(spec.requires)
        if (
            isinstance(spec.setup, PretrainingSetup)
            and spec.setup.stage_a_name
            and not spec.setup.supplied_stage_a
        ):
            return False
        return not self.workplace.dry_run or (spec.out / folder_name(spec.setup.benchmark.name)).exists()

    def check(self) -> None:
        """Load the data and build the methods, so that whatever is wrong with them shows before training."""
        problems, pending = Problems(), []
        broken: set[Setup] = set()
        for spec in self.specs:
            if spec.setup in broken:
                continue
            try:
                if not (self.is_addressable(spec) and spec.finished()):
                    pending.append(spec)
            except InputError as error:
                problems.append(str(error))
                broken.add(spec.setup)
        preflight.check_methods_build([spec for spec in pending if spec.setup.located_backbone], problems)
        problems.raise_any()
        preflight.warn_of_untried_recipes(pending)


def prepare(
    methods: MethodName | Sequence[MethodName],
    target: Target,
    workplace: Workplace,
    settings: Sequence[Mapping[str, Any]] = ({},),
    seeds: str | int | Sequence[int] | None = None,
) -> Plan:
    """A plan without runs yet: names resolved, each of `settings` checked, data and weights found."""
    start_threads()
    problems, missing = Problems(), Problems()
    loaded = load_methods(methods, problems)
    if not problems:
        check_setting_keys(loaded, list({key: None for given in settings for key in given}), problems)
    setups: list[Setup] = []
    chosen_seeds, device = None, torch.device("cpu")
    with problems.gathering():
        setups = target.setups()
    with problems.gathering():
        chosen_seeds = parse_seeds(seeds)
    for setup in with_probes(setups):
        setup.execution = workplace.execution
    for setup in setups:
        preflight.check_recipe_keys(setup, loaded, problems)
        preflight.check_scenario(setup, loaded, problems)
        preflight.check_out_is_apart(setup, workplace.out, problems)
        for method in loaded:
            for given in settings:
                with problems.gathering():
                    setup.configure(method, given)
    bad_names = bool(problems)

    with missing.gathering():
        if not workplace.remote:
            device = choose_device(workplace.device)
            check_execution(workplace.execution, device)
    with missing.gathering():
        require_writable(workplace.out)
    if bad_names:
        Problems(problems + missing).raise_any()
    if workplace.skip_missing:
        setups = preflight.without_missing_data(setups, workplace.data_root, problems)
    # Nothing is downloaded for a command that is going to be refused.
    download = not (problems or missing or workplace.dry_run)
    preflight.find_backbones(with_probes(setups), missing, download=download)
    preflight.check_needs(setups, loaded, problems)
    for setup in setups:
        if isinstance(setup, PretrainingSetup) and setup.stage_a_name:
            with missing.gathering():
                setup.supplied_stage_a = find_stage_a(setup, setup.stage_a_name, download=download)
    for setup in with_probes(setups):
        if setup.located_data is None:
            with missing.gathering():
                preflight.find_data(
                    setup, workplace.data_root, download=download and not (problems or missing)
                )
    if problems or not workplace.dry_run:
        Problems(problems + missing).raise_any()
    return Plan(workplace, loaded, setups, chosen_seeds, device, list(dict.fromkeys(missing)))


def add_references(plan: Plan) -> None:
    """On the benchmark's own seeds, so that choosing seeds cannot choose the denominator.

    The first is enough, except for a probe, whose few images make one run noisy.
    """
    for setup in with_probes(plan.setups):
        benchmark = setup.benchmark
        if benchmark.stages is not None or _has_shipped_reference(plan, setup):
            continue
        for seed in benchmark.seeds if benchmark.scenario == "probe" else benchmark.seeds[:1]:
            if not any(_is_reference_for(spec, setup, seed) for spec in plan.specs):
                spec = plan.add(setup, load_method(benchmark.reference), {}, seed)
                if not spec.is_reference:
                    raise InputError(
                        f"{spec.method.name} cannot be a reference: it must be built in and start from "
                        "random weights."
                    )


def _has_shipped_reference(plan: Plan, setup: Setup) -> bool:
    benchmark = setup.benchmark
    fitting = [
        run
        for run in shipped_references()
        if (run.benchmark, run.fingerprints.benchmark, run.architecture, run.overrides)
        == (benchmark.name, benchmark.fingerprint, setup.architecture, setup.overrides)
    ]
    method = load_method(benchmark.reference)
    fitting = [run for run in fitting if run.versions.get(run.method, 1) == method.versions.get(run.method)]
    if not fitting:
        return False
    spec = RunSpec(setup, method, setup.configure(method, {}), benchmark.seeds[0], plan.workplace.out)
    # A dry run has not read the images, and takes them to be the usual ones.
    return not plan.is_addressable(spec) or reference_key(spec.identity) in map(reference_key, fitting)


def _is_reference_for(spec: RunSpec, setup: Setup, seed: int) -> bool:
    """Two benchmarks of a suite can have the same probes."""
    if spec.seed != seed or not spec.is_reference:
        return False
    return (spec.setup.benchmark, spec.setup.backbone_name) == (setup.benchmark, setup.backbone_name)
