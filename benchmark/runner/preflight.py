"""Everything that can be known to be wrong before training starts."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from clbench.backbones.locate import locate_backbone
from clbench.data.classes import some_of
from clbench.data.locate import locate_dataset
from clbench.errors import InputError, MissingError, Problems, unknown_name
from clbench.learning.method import Need
from clbench.learning.randomness import globals_restored
from clbench.learning.rate_sweep import RateSweep
from clbench.plugins.loader import LoadedMethod, add_on_keys, load_method
from clbench.plugins.registry import methods as registered_methods
from clbench.protocol.access import Sees, StartsFrom
from clbench.protocol.settings import Recipe, Settings, Training, flatten, setting_fields
from clbench.runner.loop import build_method
from clbench.runner.pretraining_setup import PretrainingSetup
from clbench.runner.setup import Setup
from clbench.runner.spec import RunSpec

log = logging.getLogger(__name__)


def find_backbones(setups: Sequence[Setup], problems: Problems, *, download: bool) -> None:
    for name in dict.fromkeys(setup.backbone_name for setup in setups):
        with problems.gathering():
            source = locate_backbone(name, download=download)
            for setup in setups:
                if setup.backbone_name == name:
                    setup.located_backbone = source


def find_data(setup: Setup, root: Path, *, download: bool) -> None:
    setup.located_data = locate_dataset(setup.benchmark.dataset, root, download=download)
    for deviation in setup.dataset.deviations():
        setup.mark_custom(deviation)
    if setup.dataset.is_own:
        log.info("%d classes: %s.", len(setup.dataset.class_names), some_of(setup.dataset.class_names))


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
            find_data(setup, root, download=False)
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
    if isinstance(setup, PretrainingSetup):
        with problems.gathering():
            _check_stage_methods(setup, methods)


def _check_stage_methods(setup: PretrainingSetup, strategies: Sequence[LoadedMethod]) -> None:
    prober, first = load_method(setup.stages.probe.method), load_method(setup.stages.stage_a_method)
    if prober.cls.starts_from != StartsFrom.PRETRAINED:
        raise InputError(f"{prober.name} would not use the backbone it is to probe. Try probe.method=linear.")
    if (first.cls.sees, first.cls.starts_from) != (Sees.PREVIOUS_STAGE, StartsFrom.RANDOM):
        raise InputError(f"{first.name} cannot be stage A, which sees only A and starts from random weights.")
    if setup.stage_a_name and all(method.cls.starts_from == StartsFrom.RANDOM for method in strategies):
        raise InputError("None of these strategies starts from stage A. Drop --stage-a.")


def check_data_parallel(specs: Sequence[RunSpec]) -> None:
    """A probe on a frozen backbone has nothing to share, so each process simply repeats it."""
    names = {
        spec.method.name
        for spec in specs
        if not (spec.method.cls.data_parallel or (spec.requires and issubclass(spec.method.cls, RateSweep)))
    }
    if names:
        raise InputError(
            f"{', '.join(sorted(names))} cannot share one run among processes. Start clbench without "
            "torchrun; --devices spreads whole runs over GPUs. For a plug-in, see "
            "`data_parallel` in docs/scaling.md."
        )


def check_recipe_keys(setup: Setup, methods: Sequence[LoadedMethod], problems: Problems) -> None:
    """Keys of methods and add-ons, which a benchmark cannot check without loading them."""
    benchmark = setup.benchmark
    shared = [benchmark.recipe, *(entry.recipe for entry in benchmark.backbone_recipes)]
    tables: list[tuple[dict[str, Any], type[Settings]]] = [(recipe, Recipe) for recipe in shared]
    tables += [(benchmark.method_recipes.get(method.base_name, {}), method.cls.Config) for method in methods]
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
    names = registered_methods().keys() | {method.base_name for method in methods}
    for name in sorted(benchmark.method_recipes.keys() - names):
        log.warning("%s", unknown_name("method", name, names, f"Its recipe in {benchmark.name} is not used."))


def check_out_is_apart(setup: Setup, out: Path, problems: Problems) -> None:
    data = Path(setup.benchmark.dataset)
    if data.is_absolute() and out.resolve().is_relative_to(data.resolve()):
        problems.append(
            f"The results would go into {data}, where the next run would take them for a class. "
            f"Give --out a folder outside it, such as {data.resolve().parent / 'runs'}."
        )


def check_needs(setups: Sequence[Setup], methods: Sequence[LoadedMethod], problems: Problems) -> None:
    for setup in setups:
        for method in methods:
            if Need.VIT in method.cls.needs and setup.located_backbone and not setup.backbone.is_vit:
                problems.append(
                    f"{method.name} needs a vision transformer with a class token, and "
                    f"{setup.backbone_info.name} is not one. Choose another --backbone, or the suite "
                    "lite-vit."
                )


def check_methods_build(specs: Sequence[RunSpec], problems: Problems) -> None:
    """Build each method once, so that a misfit with the backbone shows now and not hours later."""
    distinct = {
        (spec.method.name, spec.setup.backbone_name, spec.setup.pipeline.size): spec for spec in specs
    }
    for spec in distinct.values():
        try:
            with globals_restored():
                build_method(spec, rehearsal=True)
        except InputError as error:
            problems.append(spec.method.explain(error))
        except Exception as error:
            problems.append(f"The method {spec.method.name!r} cannot be built. {spec.method.explain(error)}")


def warn_of_untried_recipes(specs: Sequence[RunSpec]) -> None:
    recipes: dict[str, dict[str, None]] = defaultdict(dict)
    scratch_recipes: dict[str, dict[str, None]] = defaultdict(dict)
    for spec in specs:
        benchmark, backbone = spec.setup.benchmark, spec.setup.backbone_info.name
        if spec.is_reference and not (benchmark.scratch_tried and backbone in benchmark.tried_on):
            scratch_recipes[spec.setup.architecture][benchmark.name] = None
        elif (
            spec.pretrained
            and not spec.configuration.sweep
            and isinstance(spec.config, Training)
            and backbone not in benchmark.tried_on
        ):
            recipes[backbone][benchmark.name] = None
    for backbone, names in recipes.items():
        advice = "Rates do not transfer between backbones: check them with `clbench tune`."
        log.warning("The recipe of %s was never tried on %s. %s", some_of(list(names)), backbone, advice)
    for architecture, names in scratch_recipes.items():
        risk = "A weak reference would inflate the relative scores."
        log.warning(
            "The scratch recipe of %s was never tried on %s. %s", some_of(list(names)), architecture, risk
        )
