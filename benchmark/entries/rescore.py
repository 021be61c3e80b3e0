"""Checks one result against its own predictions and its benchmark."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from clbench.data.catalog import DATASETS
from clbench.entries.limits import MAX_TEST_IMAGES, excess_of
from clbench.files import file_digest, fingerprint
from clbench.protocol.benchmark import Benchmark
from clbench.protocol.scenarios.base import SCENARIOS
from clbench.protocol.settings import ScratchRecipe, as_plain, resolve
from clbench.protocol.stream import NOT_SEEN
from clbench.results.metrics import count_per_task, labels_digest, scores
from clbench.results.migrations import ran_protocol, stored_id
from clbench.results.schema import Result
from clbench.results.store import PREDICTIONS_FILE, RESULT_FILE, read_predictions
from clbench.results.tuning import best_trial

TOLERANCE = 1e-6


def run_digest(folder: Path) -> str:
    """Of the result's content and not its bytes, which git may give other line endings."""
    content = json.loads((folder / RESULT_FILE).read_bytes())
    return hashlib.sha256(
        f"{fingerprint(content)}{file_digest(folder / PREDICTIONS_FILE)}".encode()
    ).hexdigest()


def faults_of(result: Result, folder: Path, benchmark: Benchmark | None) -> list[str]:
    """`benchmark` is the registered one, if the result is of its present version."""
    if result.status != "complete":
        return ["it is a failed run"]
    benchmark = benchmark and benchmark.up_to_stage(len(result.stage_names))
    try:
        if excess := excess_of(result, folder):
            return [excess]
        labels, predictions = read_predictions(folder)
    except Exception as error:  # Damaged files make the parsers raise nearly anything.
        return [f"{PREDICTIONS_FILE} cannot be read ({error})"]
    faults = [*_identity_faults(result), *(_protocol_faults(result, benchmark) if benchmark else [])]
    if not all(isinstance(array, np.ndarray) and array.dtype.kind == "i" for array in (labels, predictions)):
        return [*faults, f"{PREDICTIONS_FILE} does not hold arrays of whole numbers"]
    if labels.size > MAX_TEST_IMAGES:
        return [*faults, f"{PREDICTIONS_FILE} is oversized: it has more than {MAX_TEST_IMAGES:,} labels"]
    if benchmark and is_pinned(result, benchmark) and labels_digest(labels) != benchmark.test_labels:
        faults.append(f"its labels are not the test labels of {benchmark.name}")
    return faults + list(_score_faults(result, labels, predictions))


def is_pinned(result: Result, benchmark: Benchmark) -> bool:
    """Other budgets, or another stage A, leave the test images as they are."""
    return bool(benchmark.test_labels) and result.overrides.keys() <= {"budgets", "stage_a", "stage_a_epochs"}


def _identity_faults(result: Result) -> Iterator[str]:
    if stored_id(result) != result.id:
        yield "its id is not the hash of its settings, so one of them was edited"
    if result.custom != bool(result.overrides):
        yield "`custom` disagrees with `overrides`"
    if any(result.config.get(key) != value for key, value in result.changed_settings.items()):
        yield "`changed_settings` disagrees with `config`"
    if not (result.checks and result.checks.batch_independent):
        yield "its predictions depend on the test batch"
    if result.sweep and not (
        (best := best_trial(result.sweep.trials)) and best.settings == result.sweep.chosen
    ):
        yield "its sweep did not choose the trial that was best on validation images"


def _protocol_faults(result: Result, benchmark: Benchmark) -> Iterator[str]:
    plain_scratch = result.method == benchmark.reference and result.starts_from == "random"
    if result.is_reference and not (plain_scratch and not result.changed_settings):
        yield "it claims to be a scratch reference, and is another method or recipe"
    if result.scenario != benchmark.scenario:
        yield f"{benchmark.name} is not {result.scenario}"
    if result.custom:
        return
    is_older = result.reference_version < benchmark.scratch_version
    if result.is_reference and not (is_older or _has_scratch_recipe(result, benchmark)):
        yield "it claims to be a scratch reference, and its settings are not the benchmark's scratch recipe"
    if not ran_protocol(result, benchmark):
        yield f"it ran another protocol than version {benchmark.version} of {benchmark.name}"
    info = DATASETS.get(benchmark.dataset)
    labels = info.labels if info else sum(benchmark.task_sizes or ()) * bool(benchmark.sequence)
    if labels and 0 <= result.seed < 2**32 and result.split != benchmark.split(labels, result.seed):
        yield f"its tasks are not those of seed {result.seed}"


def _has_scratch_recipe(result: Result, benchmark: Benchmark) -> bool:
    recipe = as_plain(resolve(ScratchRecipe, benchmark.scratch_recipe_for(result.architecture), {}))
    recipe |= {"lr": list(benchmark.rates)} if benchmark.rates else {}
    stated = all(result.config[key] == value for key, value in recipe.items() if key in result.config)
    return stated and result.reference_version == benchmark.scratch_version


def _score_faults(result: Result, labels: np.ndarray, predictions: np.ndarray) -> Iterator[str]:
    scenario, split = SCENARIOS[result.scenario], result.split
    rows = sum(len(task.tests) for task in scenario.tasks(split, result.sees, None))
    if labels.ndim != 1 or predictions.shape != (rows, len(labels)):
        yield f"its predictions are not {rows} rows, each as long as its labels"
        return
    counts = count_per_task(scenario.task_of(split, labels), len(split.tasks))
    if counts != result.test_counts or sum(counts) != len(labels):
        yield "`test_counts` disagrees with its labels"
        return
    if not np.isin(predictions, [NOT_SEEN, *result.class_order]).all():
        yield "it predicts labels that are not among its classes"
    ours = result.model_copy(update=scores(result, labels, predictions, complete=True))
    computed, stated = (np.concatenate([[], *run.accuracy, *run.unseen_accuracy]) for run in (ours, result))
    if ours.accuracy and not (
        len(computed) == len(stated) and np.allclose(computed, stated, rtol=0, atol=TOLERANCE)
    ):
        yield "its accuracy matrix is not what its predictions give"
    for name, claimed in result.figures.items():
        value = ours.figures[name]
        if (value is None) != (claimed is None) or abs((value or 0) - (claimed or 0)) > TOLERANCE:
            yield f"it claims {name} {claimed}, and its predictions give {value}"
