"""Everything that can be known to be wrong before training starts."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from clbench.backbones.locate import locate_backbone
from clbench.errors import InputError, MissingError, Problems, unknown_name
from clbench.learning import distributed
from clbench.learning.frozen import Frozen
from clbench.learning.method import Method, Need
from clbench.learning.randomness import globals_restored
from clbench.learning.rate_sweep import RateSweep
from clbench.plugins.loader import LoadedMethod, add_on_keys, load_method
from clbench.plugins.registry import methods as registered_methods
from clbench.protocol.access import Sees, StartsFrom
from clbench.protocol.settings import Recipe, Settings, Training, flatten, setting_fields, yielding_keys
from clbench.runner.advice import BATCHNORM_ADVICE, is_lone_batchnorm
from clbench.runner.benchmark_data import locate_data, require_suitable
from clbench.runner.loop import build_method
from clbench.runner.pretraining_setup import PretrainingSetup
from clbench.runner.setup import Setup
from clbench.runner.spec import RunSpec

log = logging.getLogger(__name__)


def find_backbones(setups: Sequence[Setup], problems: Problems, *, download: bool) -> None:
    for name in dict.fromkeys(setup.backbone_name for setup in setups if not setup.located_backbone):
        with problems.gathering():
            source = locate_backbone(name, download=download)
            for setup in setups:
                if setup.backbone_name == name:
                    setup.located_backbone = source


def find_data(setup: Setup, root: Path, others: Sequence[Setup], *, download: bool) -> None:
    found = (other.located_data for other in (setup, *others) if _data_key(other) == _data_key(setup))
    dataset = next(filter(None, found), None) or locate_data(setup.benchmark, root, download=download)
    require_suitable(dataset, setup.benchmark)
    setup.located_data = dataset
    for deviation in setup.dataset.deviations():
        setup.mark_custom(deviation)


def _data_key(setup: Setup) -> object:
    return setup.benchmark.dataset, setup.benchmark.sequence, setup.scenario.by_domain


def without_missing_data(setups: Sequence[Setup], root: Path, problems: Problems) -> list[Setup]:
    """The setups whose data is on this machine, each with those of its probes. Nothing is downloaded."""
    present = [setup for setup in setups if _has_data(setup, root, problems)]
    for setup in present:
        setup.probes = [probe for probe in setup.probes if _has_data(probe, root, problems)]
    if not present and not problems:
        problems.append(
            f"--skip-missing left nothing to run: no data set was found in {root}. "
            "Give --data-root the folder that holds them, or get them with `clbench data fetch`."
        )
    return present


def _has_data(setup: Setup, root: Path, problems: Problems) -> bool:
    with problems.gathering():
        try:
            find_data(setup, root, (), download=False)
            return True
        except MissingError:
            log.warning("Skipping %s: %s is not in %s.", setup.benchmark.name, setup.benchmark.dataset, root)
    return False


def check_scenario(setup: Setup, methods: Sequence[LoadedMethod], problems: Problems) -> None:
    name, pretraining = setup.benchmark.name, isinstance(setup, PretrainingSetup)
    for method in methods:
        if Need.BUDGET in method.cls.needs and not pretraining:
            problems.append(
                f"{method.name} is a strategy of continual pretraining, and {name} is not such a benchmark. "
                "Use --suite continual-pretraining or continual-pretraining-lite."
            )
        elif pretraining and Need.BUDGET not in method.cls.needs:
            problems.append(
                f"{name} is continual pretraining, and {method.name} does not train to a budget of images. "
                "Choose a strategy from `clbench list methods`, or write one: see docs/pretraining.md."
            )
        elif setup.scenario.by_domain and not can_learn_domains(method.cls):
            problems.append(
                f"{name} brings new images of known classes, and {method.name} has no way to merge them with "
                "what it has learnt (`merges_classes`). Choose another method, such as slca or ncm. "
                "For a method of your own, see docs/domains.md."
            )
    if isinstance(setup, PretrainingSetup):
        with problems.gathering():
            _check_stage_methods(setup, methods)


def can_learn_domains(method: type[Method]) -> bool:
    return method.merges_classes or method.sees == Sees.ALL


def _check_stage_methods(setup: PretrainingSetup, strategies: Sequence[LoadedMethod]) -> None:
    prober, first = load_method(setup.stages.probe.method), load_method(setup.stages.stage_a_method)
    if prober.cls.starts_from != StartsFrom.PRETRAINED:
        raise InputError(f"{prober.name} would not use the backbone it is to probe. Try probe.method=linear.")
    if (first.cls.sees, first.cls.starts_from) != (Sees.PREVIOUS_STAGE, StartsFrom.RANDOM):
        raise InputError(f"{first.name} cannot be stage A, which sees only A and starts from random weights.")
    if setup.stage_a_name and all(method.cls.starts_from == StartsFrom.RANDOM for method in strategies):
        raise InputError("None of these strategies starts from stage A. Drop --stage-a.")


def check_divided_batches(specs: Sequence[RunSpec]) -> None:
    """A loss that is not written for a part of a batch would silently be another loss."""
    undeclared = [spec for spec in specs if not spec.method.cls.data_parallel]
    # A probe on a frozen backbone has nothing to share, so each process simply repeats it.
    shared = [spec for spec in undeclared if not (spec.requires and issubclass(spec.method.cls, RateSweep))]
    if shared and distributed.under_torchrun():
        raise InputError(
            f"{_names(shared)} cannot share one run among processes. Start clbench without torchrun; "
            "--devices spreads whole runs over GPUs. For a plug-in, see `data_parallel` in docs/scaling.md."
        )
    if divided := list(filter(_has_micro_batches, undeclared)):
        raise InputError(
            f"{_names(divided)} cannot work through a batch in parts. Drop --micro-batch, and lower "
            "batch_size "
            "if memory is short. For a plug-in, see `data_parallel` in docs/scaling.md."
        )


def _has_micro_batches(spec: RunSpec) -> bool:
    """Batches of cached features are never divided."""
    size, config, method = spec.setup.execution.micro_batch, spec.config, spec.method.cls
    return bool(
        size
        and isinstance(config, Training)
        and size < config.batch_size
        and not issubclass(method, RateSweep)
    )


def _names(specs: Sequence[RunSpec]) -> str:
    return ", ".join(sorted({spec.method.name for spec in specs}))


def check_recipe_keys(setup: Setup, methods: Sequence[LoadedMethod], problems: Problems) -> None:
    """Keys of methods and add-ons, which a benchmark cannot check without loading them."""
    benchmark = setup.benchmark
    shared = [benchmark.recipe, *(entry.recipe for entry in benchmark.backbone_recipes)]
    tables: list[tuple[dict[str, Any], type[Settings]]] = [(recipe, Recipe) for recipe in shared]
    own = benchmark.recipes_by_method()
    tables += [(table, method.cls.Config) for method in methods for table in own.get(method.base_name, [])]
    if benchmark.stages is not None:
        with problems.gathering():
            first = load_method(benchmark.stages.stage_a_method).cls.Config
            tables += [(recipe, first) for recipe in benchmark.stages.objective_recipes.values()]
    for recipe, config in tables:
        known = setting_fields(config).keys() | add_on_keys()
        for key in sorted(flatten(recipe).keys() - known):
            problems.append(
                str(unknown_name("recipe key", key, known, f"Mend the benchmark {benchmark.name}."))
            )
    for method in methods:
        given = {key for table in own.get(method.base_name, []) for key in flatten(table)}
        fixed = setting_fields(method.cls.Config).keys() - yielding_keys(method.cls.Config)
        for key in sorted(given & fixed):
            log.warning(
                "%s keeps its own %s, so the one in the recipe of %s is not used. To change it, use --set.",
                *(method.name, key, benchmark.name),
            )
    names = registered_methods().keys() | {method.base_name for method in methods}
    for name in sorted(own.keys() - names):
        log.warning("%s", unknown_name("method", name, names, f"Its recipe in {benchmark.name} is not used."))


def check_out_is_apart(setup: Setup, out: Path, problems: Problems) -> None:
    for data in map(Path, setup.benchmark.datasets):
        if data.is_absolute() and out.resolve().is_relative_to(data.resolve()):
            problems.append(
                f"The results would go into {data}, where the next run would take them for a class. "
                f"Give --out a folder outside it, such as {data.resolve().parent / 'runs'}."
            )


def check_needs(setups: Sequence[Setup], methods: Sequence[LoadedMethod], problems: Problems) -> None:
    for setup in setups:
        for method in filter(setup.is_for, methods):
            if Need.VIT in method.cls.needs and setup.located_backbone and not setup.backbone.is_vit:
                problems.append(
                    f"{method.name} needs a vision transformer with a class token, and "
                    f"{setup.backbone_info.name} is not one. Choose another --backbone, or the suite "
                    "lite-vit."
                )


def check_methods_build(specs: Sequence[RunSpec], problems: Problems) -> None:
    """Build each method once, so that a misfit with the backbone shows now and not hours later."""
    distinct = {
        (spec.method.name, spec.setup.backbone_name, spec.setup.pipeline.size, _one_at_a_time(spec)): spec
        for spec in specs
    }
    for spec in distinct.values():
        try:
            with globals_restored():
                method = build_method(spec, rehearsal=True)
                if _one_at_a_time(spec):
                    _check_batchnorm(method, spec)
        except InputError as error:
            problems.append(spec.method.explain(error))
        except Exception as error:
            problems.append(f"The method {spec.method.name!r} cannot be built. {spec.method.explain(error)}")


def _one_at_a_time(spec: RunSpec) -> bool:
    return getattr(spec.config, "batch_size", None) == 1


def _check_batchnorm(method: Method, spec: RunSpec) -> None:
    """One image is enough for BatchNorm only while every feature map is larger than 1 x 1."""
    if isinstance(method.embed, Frozen):
        return
    size = spec.setup.pipeline.size
    try:
        with torch.no_grad():
            method.backbone.train()(torch.zeros(1, 3, size, size))
    except ValueError as error:
        if not is_lone_batchnorm(error):
            raise
        raise InputError(f"{spec.method.name} has batch_size=1 at {size} px. {BATCHNORM_ADVICE}") from None
