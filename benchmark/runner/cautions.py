"""Warnings before training: what will run, but probably not as the user means it."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from clbench.data.catalog import DATASETS
from clbench.data.classes import some_of
from clbench.errors import Problems
from clbench.learning.method import Need
from clbench.protocol.access import Sees
from clbench.protocol.settings import Training
from clbench.results.ranking import settings_in_use
from clbench.runner.request import RunRequest
from clbench.runner.spec import RunSpec

# A setting, the one that it depends on, and the values of that for which it matters.
_CONDITIONS = {"momentum": ("optimizer", ("sgd", "lars")), "step_at": ("schedule", ("step",))}

log = logging.getLogger(__name__)


def warn_of_unused_options(request: RunRequest, specs: Sequence[RunSpec]) -> None:
    """`specs` are the runs that --set reaches."""
    configs = [(spec.method.name, spec.configuration.plain()) for spec in specs]
    for key in {**(request.settings or {}), **(request.grid or {})}:
        users = {name for name, config in configs if _has_effect(key, config)}
        if others := sorted({name for name, _ in configs} - users):
            level = logging.INFO if users else logging.WARNING
            log.log(
                level,
                "%s %s has no effect on %s with these settings.",
                "--grid" if key in (request.grid or {}) else "--set",
                key,
                ", ".join(others),
            )
    if request.data_root and not any(DATASETS.keys() & spec.setup.benchmark.datasets for spec in specs):
        log.warning("--data-root is not used: it is where the built-in data sets lie.")


def _has_effect(key: str, config: Mapping[str, Any]) -> bool:
    other, values = _CONDITIONS.get(key, ("", ()))
    return key in settings_in_use(config) and (other not in config or config[other] in values)


def check_single_classes(specs: Sequence[RunSpec], problems: Problems) -> None:
    """Where most tasks teach nothing, the score would be chance."""
    noted = [(spec, note) for spec in specs if (note := single_class_note(spec))]
    lines = {f"{spec.method.name}: {note}": spec.classes_per_task for spec, note in noted}
    for line, sizes in lines.items():
        line += " Give each task two classes, or use a method such as ncm or slca."
        if sizes.count(1) > len(sizes) / 2:
            problems.append(f"{line} A plug-in that can learn so declares `learns_single_classes = True`.")
        else:
            log.warning("%s", line)


def single_class_note(spec: RunSpec) -> str:
    """For a method that trains by gradients, and has no earlier class to set a new one against."""
    method, config = spec.method.cls, spec.config
    has_others = method.sees != Sees.CURRENT or method.needs & {Need.MEMORY, Need.HISTORY}
    if has_others or method.learns_single_classes:
        return ""
    if not isinstance(config, Training) or getattr(config, "logits", "task") != "task":
        return ""
    sizes = spec.classes_per_task
    if 1 not in sizes:
        return ""
    return (
        f"{sizes.count(1)} of the {len(sizes)} tasks {'has' if sizes.count(1) == 1 else 'have'} one class. "
        "Cross-entropy over one class is always 0, so training on a task's own classes learns nothing there."
    )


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
        advice = "Learning rates do not transfer between backbones: check them with `clbench tune`."
        log.warning("The recipe of %s was never tried on %s. %s", some_of(list(names)), backbone, advice)
    for architecture, names in scratch_recipes.items():
        risk = "A weak reference would inflate the relative scores."
        log.warning(
            "The scratch recipe of %s was never tried on %s. %s", some_of(list(names)), architecture, risk
        )
