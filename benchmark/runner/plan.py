"""From a request to the list of runs that carry it out."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from clbench.errors import InputError, Problems
from clbench.plugins.loader import LoadedMethod, load_method
from clbench.protocol.search import grid_settings
from clbench.results.identity import reference_key
from clbench.results.migrations import ran_protocol
from clbench.results.shipped import shipped_references
from clbench.runner import cautions, preflight
from clbench.runner.account import account_of
from clbench.runner.continuation import ContinuedSetup, ContinuedSpec, continued_setup, require_fitting
from clbench.runner.environment import choose_device, require_writable
from clbench.runner.hardware import check_execution, start_threads
from clbench.runner.pretraining_plan import find_stage_a, pretraining_specs
from clbench.runner.pretraining_setup import PretrainingSetup
from clbench.runner.request import RunRequest
from clbench.runner.resolve import check_setting_keys, load_methods, parse_seeds, setups_of
from clbench.runner.setup import Setup, with_probes
from clbench.runner.spec import RunSpec, folder_name

log = logging.getLogger(__name__)


@dataclass
class Plan:
    request: RunRequest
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
        kind: Any = ContinuedSpec if isinstance(setup, ContinuedSetup) else RunSpec
        self.specs.append(
            kind(setup, method, setup.configure(method, settings), seed, self.request.out_folder)
        )
        return self.specs[-1]

    def add_all(
        self, setup: Setup, methods: Sequence[tuple[LoadedMethod, Mapping[str, Any]]], seed: int
    ) -> None:
        """Each method with its settings, and in pretraining also stage A and the probes."""
        if isinstance(setup, PretrainingSetup):
            self.specs += pretraining_specs(setup, methods, seed, self.request.out_folder)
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
        return not self.request.dry_run or (spec.out / folder_name(spec.setup.benchmark.name)).exists()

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
        for spec in pending:
            if isinstance(spec, ContinuedSpec):
                with problems.gathering():
                    require_fitting(spec)
        cautions.check_single_classes([spec for spec in pending if spec.setup.located_data], problems)
        problems.raise_any()
        for setup in {repr(setup.benchmark): setup for setup in self.setups}.values():
            if setup.located_data and setup.dataset.is_own:
                log.info("%s", account_of(setup))
        cautions.warn_of_untried_recipes(pending)


def plan_runs(request: RunRequest) -> Plan:
    grid, tuning = grid_settings(request.grid or {}, request.settings or {}), request.tuning
    if tuning and tuning.best is None:
        raise InputError("Every trial of that tuning log failed, so it has no settings to use. Tune again.")
    best = tuning.fixed | (tuning.best or {}) if tuning else {}
    plan, problems = prepare(request, grid), Problems()
    tuned = [method for method in plan.methods if tuning and tuning.is_about(method.name)]
    if tuning and not tuned:
        raise InputError(f"That log tuned {tuning.method}, which is not among the methods to run.")
    check_setting_keys(tuned, list(best), problems)
    problems.raise_any()
    asked = [
        (method, best | given if method in tuned else given) for method in plan.methods for given in grid
    ]
    for setup in plan.setups:
        setup.models_to_save = frozenset(method.name for method in plan.methods if request.saves_models)
        setup.requires_models = bool(request.save_model)
        # A method that lacks a key of the grid runs once for all its values.
        distinct = {
            (method.name, repr(setup.configure(method, given))): (method, given)
            for method, given in asked
            if setup.is_for(method)
        }
        for seed in plan.seeds_of(setup):
            plan.add_all(setup, list(distinct.values()), seed)
    cautions.warn_of_unused_options(request, plan.specs)
    if request.reference:
        add_references(plan)
    preflight.check_divided_batches(plan.specs)
    return plan


def prepare(request: RunRequest, candidates: Sequence[Mapping[str, Any]] = ()) -> Plan:
    """A plan without runs yet: names resolved, settings or `candidates` checked, data and weights found."""
    start_threads()
    settings = candidates or [request.settings or {}]
    problems, missing = Problems(), Problems()
    setups: list[Setup] = []
    if request.continue_from is None:
        loaded = load_methods(request.method, problems)
    else:
        method, continued = continued_setup(request)
        loaded, setups = [method], [continued]
    if not problems:
        check_setting_keys(loaded, list({key: None for given in settings for key in given}), problems)
    chosen_seeds, device = None, torch.device("cpu")
    with problems.gathering():
        setups = setups or setups_of(request, loaded)
    with problems.gathering():
        chosen_seeds = parse_seeds(request.seeds)
    for setup in with_probes(setups):
        setup.execution = request.execution
    for setup in setups:
        preflight.check_recipe_keys(setup, loaded, problems)
        preflight.check_scenario(setup, loaded, problems)
        preflight.check_out_is_apart(setup, request.out_folder, problems)
        for method in loaded:
            for given in settings:
                with problems.gathering():
                    setup.configure(method, given)
    bad_names = bool(problems)

    with missing.gathering():
        if not request.remote:
            device = choose_device(request.workers[0] if request.workers else request.device)
            check_execution(request.execution, device)
    for setup in with_probes(setups):
        setup.device = device
    with missing.gathering():
        require_writable(request.out_folder)
    if bad_names:
        Problems(problems + missing).raise_any()
    if request.skip_missing:
        setups = preflight.without_missing_data(setups, request.data_folder, problems)
    # Nothing is downloaded for a command that is going to be refused.
    download = not (problems or missing or request.dry_run)
    preflight.find_backbones(with_probes(setups), missing, download=download)
    preflight.check_needs(setups, loaded, problems)
    for setup in setups:
        if isinstance(setup, PretrainingSetup) and setup.stage_a_name:
            with missing.gathering():
                setup.supplied_stage_a = find_stage_a(setup, setup.stage_a_name, download=download)
    for setup in with_probes(setups):
        if setup.located_data is None:
            with missing.gathering():
                may_download = download and not (problems or missing)
                preflight.find_data(setup, request.data_folder, setups, download=may_download)
    if problems or not request.dry_run:
        Problems(problems + missing).raise_any()
    return Plan(request, loaded, setups, chosen_seeds, device, list(dict.fromkeys(missing)))


def add_references(plan: Plan) -> None:
    """On the benchmark's own seeds, so that choosing seeds cannot choose the denominator."""
    for setup in with_probes(plan.setups):
        benchmark, seeds = setup.benchmark, setup.benchmark.seeds[: setup.scenario.reference_seeds]
        if not seeds or _has_shipped_reference(plan, setup):
            continue
        for seed in seeds:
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
        if (run.benchmark, run.reference_version, run.architecture, run.overrides)
        == (benchmark.name, benchmark.scratch_version, setup.architecture, setup.overrides)
        and ran_protocol(run, benchmark)
    ]
    method = load_method(benchmark.reference)
    fitting = [run for run in fitting if run.versions.get(run.method, 1) == method.versions.get(run.method)]
    if not fitting:
        return False
    spec = RunSpec(setup, method, setup.configure(method, {}), benchmark.seeds[0], plan.request.out_folder)
    # A dry run has not read the images, and takes them to be the usual ones.
    return not plan.is_addressable(spec) or reference_key(spec.identity) in map(reference_key, fitting)


def _is_reference_for(spec: RunSpec, setup: Setup, seed: int) -> bool:
    """Two benchmarks of a suite can have the same probes, and two backbones the same architecture."""
    if spec.seed != seed or not spec.is_reference:
        return False
    return _trains_alike(spec.setup) == _trains_alike(setup)


def _trains_alike(setup: Setup) -> tuple[object, ...]:
    if setup.located_backbone is None:
        return setup.benchmark, setup.backbone_name
    return setup.benchmark, setup.architecture, setup.pipeline
