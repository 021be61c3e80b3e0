"""What makes two runs the same run, the same row, or rivals in one ranking."""

from collections.abc import Mapping
from typing import Any

from clbench.files import fingerprint
from clbench.protocol.settings import hashed_fields
from clbench.results.schema import Result, RunIdentity

ENGINE_VERSION = 1
"""Raise it when a change to the harness, or to a part that methods share, changes what a run computes."""

_DECIDE_TRAINING = ("engine_version", "architecture", "seed", "config", "execution", "input", "class_order")
# They follow from the other fields, or say how those are stored.
_NOT_DECISIVE = {"id_format", "built_in", "fixed_order", "unhashed", "versions", "fingerprints"}


def run_id(run: RunIdentity) -> str:
    """Equal for two copies of a run, whichever release made them. No scratch recipe reaches a method's."""
    contents = [run.fingerprints.data, run.fingerprints.weights, _source(run)]
    return fingerprint([decisive_fields(run), contents])[:16]


def decisive_fields(run: RunIdentity) -> dict[str, Any]:
    fields = hashed_fields(run, "run", RunIdentity.model_fields.keys() - _NOT_DECISIVE)
    raised = _raised(run.versions)
    return fields | {"config": _settings(run)} | ({"versions": raised} if raised else {})


def training_key(run: RunIdentity, train_images: str) -> str:
    """Equal for runs that train alike on all these images at once, into whatever tasks they are split."""
    decisive = decisive_fields(run)
    return fingerprint([[decisive[key] for key in _DECIDE_TRAINING], code_key(run), train_images])[:16]


def reference_key(run: RunIdentity) -> str:
    """Equal for runs that share one scratch reference."""
    return fingerprint([question_key(run), protocol_key(run), run.engine_version, run.fingerprints.data])


def protocol_key(run: RunIdentity) -> str:
    """Equal for runs whose benchmarks divide the images alike."""
    # Within a single task, the order of the classes changes nothing that a method is asked.
    is_ordered = run.fixed_order and len(run.task_sizes) > 1
    order = run.class_order if is_ordered else sorted(run.class_order)
    return fingerprint([run.benchmark_version, run.scenario, run.protocol, run.task_sizes, is_ordered, order])


def question_key(run: RunIdentity) -> str:
    """Equal for the same command, even if the benchmark or its images have changed in between."""
    stages = [len(run.stage_names)] if run.stage_names else []
    return fingerprint([run.benchmark, run.overrides, run.input, run.architecture, *stages])


def ranking_key(run: RunIdentity) -> str:
    """Equal for runs that compete: they also start from the same weights."""
    return fingerprint([reference_key(run), run.backbone, run.fingerprints.weights])


def suite_key(run: RunIdentity) -> str:
    """Equal for the rankings of several benchmarks that one table may sum up."""
    return fingerprint([run.backbone, run.fingerprints.weights, shared_overrides(run)])


def shared_overrides(run: RunIdentity) -> dict[str, Any]:
    """Those that the benchmarks of a suite have in common. Each one's data is its own."""
    return {key: value for key, value in run.overrides.items() if key != "data"}


def code_key(run: RunIdentity) -> str:
    """Equal for runs of the same version or source of a method."""
    return fingerprint([_source(run), _raised(run.versions), run.reference_version, run.known_fault])


def standing_key(run: Result) -> str:
    """Equal for one row of a suite's table. Its benchmarks may differ in recipe and entry."""
    return fingerprint([run.method, run.changed_settings, run.execution, code_key(run)])


def method_key(run: Result) -> str:
    """Equal for one method with the settings that were asked for, from one entry or from none."""
    source = [run.origin.entry, run.origin.shipped, run.origin.superseded]
    return fingerprint([run.method, run.changed_settings, run.execution, code_key(run), source])


def line_key(run: Result) -> str:
    """Equal for one method with all its settings, on any seed and at any budget."""
    return fingerprint([method_key(run), settings_key(run), run.is_shared])


def settings_key(run: RunIdentity) -> str:
    return fingerprint(_settings(run))


def row_key(run: Result) -> str:
    """Equal for runs that differ only in their seed, and so are averaged."""
    return fingerprint([ranking_key(run), line_key(run), run.stage and run.stage.budget])


def share_test_images(first: Result, second: Result) -> bool:
    """Whether they can be compared image by image. Older results know only the data as a whole."""
    same_test_set = bool(first.test_images) and first.test_images == second.test_images
    return same_test_set or first.fingerprints.data == second.fingerprints.data


def _source(run: RunIdentity) -> str:
    """A built-in method's versions stand for its source."""
    return "" if run.built_in else run.fingerprints.method


def _settings(run: RunIdentity) -> dict[str, Any]:
    return {key: value for key, value in run.config.items() if key not in run.unhashed}


def _raised(versions: Mapping[str, int]) -> dict[str, int]:
    return {name: version for name, version in versions.items() if version != 1}
