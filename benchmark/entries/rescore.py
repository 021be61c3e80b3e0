"""Checks one result against its predictions, its benchmark, and whatever has overtaken it."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath

import numpy as np

from clbench.data.catalog import DATASETS
from clbench.entries.layout import MAX_TEST_IMAGES, excess_of
from clbench.files import file_digest, fingerprint
from clbench.migrations.results import ran_protocol, stored_id
from clbench.plugins.registry import built_in_versions
from clbench.protocol.benchmark import Benchmark
from clbench.protocol.scenarios import SCENARIOS
from clbench.protocol.settings import ScratchRecipe, as_plain, resolve
from clbench.protocol.stream import NOT_SEEN
from clbench.results import identity
from clbench.results.metrics import Answers, count_per_task, labels_digest, scores
from clbench.results.schema import Result, RunIdentity
from clbench.results.store import PREDICTIONS_FILE, RESULT_FILE, best_trial, read_answers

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
        answers = read_answers(folder, result)
    except Exception as error:  # Damaged files make the parsers raise nearly anything.
        return [f"{PREDICTIONS_FILE} cannot be read ({error})"]
    faults = [*_identity_faults(result), *(_protocol_faults(result, benchmark) if benchmark else [])]
    if not all(isinstance(array, np.ndarray) and array.dtype.kind == "i" for array in answers[:4]):
        return [*faults, f"{PREDICTIONS_FILE} does not hold arrays of whole numbers"]
    if answers.labels.size > MAX_TEST_IMAGES:
        return [*faults, f"{PREDICTIONS_FILE} is oversized: it has more than {MAX_TEST_IMAGES:,} labels"]
    if benchmark and is_pinned(result, benchmark) and labels_digest(answers.labels) != benchmark.test_labels:
        faults.append(f"its labels are not the test labels of {benchmark.name}")
    return faults + list(_score_faults(result, answers))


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
    labels = info.labels if info else sum(len(stage.classes) for stage in benchmark.sequence)
    if labels and 0 <= result.seed < 2**32 and result.split != benchmark.split(labels, result.seed):
        yield f"its tasks are not those of seed {result.seed}"


def _has_scratch_recipe(result: Result, benchmark: Benchmark) -> bool:
    recipe = as_plain(resolve(ScratchRecipe, benchmark.scratch_recipe_for(result.architecture), {}))
    recipe |= {"lr": list(benchmark.rates)} if benchmark.rates else {}
    stated = all(result.config[key] == value for key, value in recipe.items() if key in result.config)
    return stated and result.reference_version == benchmark.scratch_version


def _score_faults(result: Result, answers: Answers) -> Iterator[str]:
    labels, predictions, groups, mid_task, _ = answers
    rows, tasks = 1 if result.stage else len(result.task_sizes), len(result.task_sizes)
    if labels.ndim != 1 or (predictions.shape, mid_task.shape) != (
        (rows, len(labels)),
        (len(result.mid_task), len(labels)),
    ):
        yield f"its predictions are not {rows + len(result.mid_task)} rows, each as long as its labels"
        return
    is_grouped = groups.shape == labels.shape and np.isin(groups, range(tasks)).all()
    if not is_grouped or count_per_task(groups, tasks) != result.test_counts:
        yield "`test_counts` disagrees with its labels"
        return
    if SCENARIOS[result.scenario].groups_by_class and not np.array_equal(
        groups, result.split.task_of(labels)
    ):
        yield "its test images count towards other tasks than those of their classes"
    if not all(np.isin(each, [NOT_SEEN, *result.class_order]).all() for each in (predictions, mid_task)):
        yield "it predicts labels that are not among its classes"
    ours = result.model_copy(update=scores(result, answers, complete=True))
    computed, stated = (
        np.concatenate([[test.accuracy for test in run.mid_task], *run.accuracy, *run.unseen_accuracy])
        for run in (ours, result)
    )
    if ours.accuracy and not (
        len(computed) == len(stated) and np.allclose(computed, stated, rtol=0, atol=TOLERANCE)
    ):
        yield "its accuracy matrix is not what its predictions give"
    for name, claimed in result.figures.items():
        value = ours.figures[name]
        if (value is None) != (claimed is None) or abs((value or 0) - (claimed or 0)) > TOLERANCE:
            yield f"it claims {name} {claimed}, and its predictions give {value}"


def older_version(run: RunIdentity, registered: Mapping[str, Benchmark]) -> str:
    """What has a newer version than the one that ran; empty if nothing has."""
    current, benchmark = built_in_versions(), registered.get(run.benchmark)
    ran = dict.fromkeys(run.method.split("+"), 1) | run.versions
    versions = [(name, version, current.get(name, 1)) for name, version in ran.items()]
    versions += [(run.benchmark, run.benchmark_version, benchmark.version if benchmark else 1)]
    if run.is_reference and benchmark:
        versions += [("the reference", run.reference_version, benchmark.scratch_version)]
    versions += [("the harness", run.engine_version, identity.ENGINE_VERSION)]
    return next((f"version {then} of {name}" for name, then, now in versions if then < now), run.known_fault)


def with_edits_marked(local: Sequence[Result], planned_at: Mapping[str, str]) -> list[Result]:
    """The run that a command asked for last shows how a plug-in, a benchmark and its images are now."""
    in_order = sorted(local, key=lambda run: planned_at.get(run.id, run.environment.finished_at))
    # Two folders of one name are two data sets, not one that has changed.
    latest = {(identity.question_key(run), run.own_data): run for run in in_order}
    of_method = {(identity.reference_key(run), run.method): run for run in in_order}
    references = {identity.reference_key(run): run for run in in_order if run.is_reference}

    def edit(run: Result) -> str:
        now, key = latest[identity.question_key(run), run.own_data], identity.reference_key(run)
        inputs = of_method[key, run.method].inputs
        unchanged = {
            "its images have changed": run.fingerprints.data == now.fingerprints.data,
            "its benchmark was edited": identity.protocol_key(run) == identity.protocol_key(now),
            "its source was edited": run.built_in
            or run.fingerprints.method == of_method[key, run.method].fingerprints.method,
            **{
                f"{PurePath(name).name} was changed": inputs.get(name, digest) == digest
                for name, digest in run.inputs.items()
            },
            "its scratch recipe was edited": not run.is_reference
            or identity.settings_key(run) == identity.settings_key(references[key]),
        }
        return next((reason for reason, same in unchanged.items() if not same), "")

    return [marked(run, edit(run)) for run in local]


def marked(run: Result, reason: str) -> Result:
    return (
        run.with_origin(replace(run.origin, superseded=reason))
        if reason and not run.origin.superseded
        else run
    )
