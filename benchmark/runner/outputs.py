"""What a run leaves in its folder: its result and predictions, its model, its source and some mistakes."""

import logging
import os
import traceback
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from clbench.backbones.compute_mode import ComputeMode
from clbench.data.classes import some_of
from clbench.files import fingerprint, write_text
from clbench.learning import distributed
from clbench.learning.journal import Journal
from clbench.learning.meter import Meter
from clbench.learning.state import StateError
from clbench.migrations.models import upgrade_note
from clbench.models.method_code import MethodRecord, trust
from clbench.models.saved import LearntImages, ModelCard, SavedModel, logits_of_patterns
from clbench.plugins.inputs import read_inputs, write_inputs
from clbench.protocol.registry import built_in_benchmarks, find_benchmark
from clbench.protocol.settings import as_plain, setting_fields
from clbench.protocol.stream import NOT_SEEN
from clbench.results import store as files
from clbench.results.metrics import scores
from clbench.results.schema import Checks, Cost, Result, Sweep, Trial
from clbench.runner.checks import single_class_note
from clbench.runner.device import describe_environment
from clbench.runner.job import Job
from clbench.runner.parents import save_for_children

if TYPE_CHECKING:
    from clbench.runner.run import Host, Run

TRACEBACK_FILE = "traceback.txt"

log = logging.getLogger(__name__)


def journal_of(job: Job) -> Journal:
    request = job.spec.setup.request
    described = {"method", "benchmark", "backbone", "seed", "config", "overrides"}
    wandb = {
        "project": os.environ.get("WANDB_PROJECT", "clbench"),
        "name": job.spec.title,
        "group": os.environ.get("WANDB_RUN_GROUP", job.id),
        "config": job.identity.model_dump(mode="json", include=described),
    }
    return Journal(job.folder, tensorboard=request.tensorboard, wandb=wandb if request.wandb else None)


def result_of(
    job: Job, host: "Host", run: "Run | None", checks: Checks | None = None, error: str | None = None
) -> Result:
    """A run that failed before its method was built has no `run`."""
    spec, setup, method = job.spec, job.spec.setup, job.spec.method
    found: dict[str, Any] = {"accuracy": [], "metrics": None}
    if run and job.identity.evaluated_on != "nothing":
        found = scores(job.identity, run.answers(), complete=error is None) | {"sweep": _sweep(run, error)}
    probes = map(find_benchmark, setup.benchmark.stages.probes if setup.benchmark.stages else ())
    passing = method.inputs.keys() - method.lasting_inputs().keys()
    return Result(
        **dict(job.identity),
        **found,
        id=job.id,
        status="complete" if error is None else "failed",
        error=error,
        cost=_cost(run),
        probe_groups={probe.name: probe.group for probe in probes},
        checks=checks,
        changed_settings=spec.changed_settings,
        class_names=setup.dataset.label_names,
        class_texts=_class_texts(job),
        domains=setup.dataset.domains_in(job.identity.class_order),
        test_images=job.stream.test.fingerprint,
        scope=_scope(job),
        own_data=fingerprint(setup.benchmark.datasets)[:16] if setup.has_own_images else "",
        request=setup.given | ({"method": method.given} if method.given and not setup.model else {}),
        inputs={name: digest for name, digest in read_inputs(job.folder).items() if name not in passing},
        notes=_notes(job, run, is_complete=error is None),
        tuning=files.logs_behind(method.name, job.identity.config, host.tuning_logs),
        environment=describe_environment(
            host.device, setup.request.command, run.method.backbone.compute_mode if run else ComputeMode()
        ),
    )


def _class_texts(job: Job) -> list[str]:
    setup = job.spec.setup
    texts = list(setup.dataset.class_texts or ())
    return (
        [] if setup.has_own_images or setup.dataset.domains or texts == setup.dataset.label_names else texts
    )


def _sweep(run: "Run", error: str | None) -> Sweep | None:
    if not run.job.rates or error:
        return run.choice.sweep if run.choice else None
    by_rate = dict(zip(run.job.rates, run.scores_of_heads(), strict=True))
    seconds = round(run.meter.seconds / len(by_rate), 2)
    trials = [Trial(settings={"lr": rate}, score=score, seconds=seconds) for rate, score in by_rate.items()]
    return Sweep(trials=trials, chosen={}, validation_images=len(run.stream.test))


def _cost(run: "Run | None") -> Cost:
    meter, steps_taken = (run.meter, run.checkpoints.steps_taken) if run else (Meter(), 0)
    if run and run.choice:
        steps_taken += sum(cost.steps + cost.repeated_steps for cost in run.choice.costs)
    counts: dict[str, Any] = {name: round(value) for name, value in asdict(meter.counts).items()}
    counts["cached_seconds"] = round(meter.counts.cached_seconds, 4)
    return Cost(
        seconds=round(meter.seconds, 2),
        repeated_steps=max(0, steps_taken - meter.counts.steps),
        phases={name: round(seconds, 2) for name, seconds in meter.phases.items()},
        **counts,
    )


def _notes(job: Job, run: "Run | None", *, is_complete: bool) -> list[str]:
    spec, model = job.spec, job.spec.setup.model
    notes = [str(note) for note in run.method.notes] if run else []
    # A page looks these up for a built-in benchmark, but it does not have a user's file.
    if spec.setup.benchmark.name not in built_in_benchmarks():
        published = spec.setup.benchmark.published_settings(spec.method.base_name)
        notes += published.notes_on(spec.stated_config, spec.changed_settings)
    if run and is_complete and (spent := run.meter.counts.train_images) < (job.budget or 0):
        notes.append(f"It trained on only {spent:,} of its {job.budget:,} images.")
    if spec.learns_online and not spec.setup.scenario.online:
        notes.append("It is an online method, so it saw each task's images in one pass.")
    if run and run.transform.mixers and not run.method.takes_mixed_images:
        notes.append("The method cannot take mixed images, so it trained without mixup and CutMix.")
    if model and len(job.stream.test):
        names, tested = spec.setup.dataset.class_names, set(job.stream.test.labels.tolist())
        notes.append(
            f"Tested on {len(tested)} of its {len(names)} classes: "
            f"{some_of([names[at] for at in sorted(tested)], 30)}."
        )
        if untested := [name for label, name in enumerate(names) if label not in tested]:
            notes[-1] += f" There were no test images of {some_of(untested, 30)}."
    began_as = model.card.method.version if model else job.identity.versions.get(spec.method.base_name)
    notes += [*upgrade_note(spec.method.name, began_as), single_class_note(spec, job)]
    return [note for note in notes if note]


def _scope(job: Job) -> str:
    if (model := job.spec.setup.model) is None or not len(job.stream.test):
        return ""
    tested, classes = set(job.stream.test.labels.tolist()), len(job.stream.class_order)
    if min(tested) >= len(model.card.classes):
        return "new classes only"
    marks = [f"{len(tested)} of {classes} classes only"] if len(tested) < classes else []
    if not model.learnt.is_complete:
        marks.append("may have trained on its test images")
    return "; ".join(marks)


def store(job: Job, run: "Run", result: Result) -> Result:
    """Returns the result that stands. A run that is repeated for its model keeps its first."""
    spec, folder, first, answers = job.spec, job.folder, job.completed(), run.answers()
    if result.checks and not (result.checks.batch_independent or job.is_trial):
        log.warning(
            "%s predicts differently for an image alone and in a batch, so it is not ranked. "
            "`clbench check` says more.",
            spec.method.name,
        )
    differs = first is not None and not np.array_equal(files.read_predictions(folder)[1], answers.predictions)
    write_inputs(folder, result.inputs)
    if first is None:
        save_for_children(run.method, folder, spec.files_for_children)
        files.write_answers(folder, answers)
    if result.evaluated_on != "validation":
        if copied := spec.method.code.copy_to(folder, read_inputs(folder)):
            trust(copied)
        if result.kind == "incremental" and result.metrics and not (result.is_reference or differs):
            files.write_mistakes(folder, _mistakes(job, answers.predictions[-1]))
        # A model that an earlier attempt left is replaced, since it would not match these predictions.
        if spec.saves_model or (folder / files.MODEL_FILE).exists():
            _save_model(job, run)
    (folder / TRACEBACK_FILE).unlink(missing_ok=True)
    if first is None or not differs:
        files.write_result(folder, result, job.result_name)
        return result
    files.write_answers(folder / files.REPEAT_FOLDER, answers)
    files.write_result(folder / files.REPEAT_FOLDER, result)
    log.warning(
        "Trained again, it scores %.1f%%. Its first result, %.1f%%, stands; that of the saved model is in "
        "%s.",
        *(result.score, first.score, folder / files.REPEAT_FOLDER),
    )
    return first


def store_failure(job: Job, result: Result, error: Exception) -> Result:
    if not distributed.is_main():
        return result
    if not job.is_trial:
        log.error("%s failed. %s\n  Details: %s", job.spec.title, result.error, job.folder / TRACEBACK_FILE)
        write_text(job.folder / TRACEBACK_FILE, "".join(traceback.format_exception(error)))
    # A finished run is trained again for --save-model. If that fails, its first result stays.
    if not job.completed():
        files.write_result(job.folder, result, job.result_name)
    return result


def _save_model(job: Job, run: "Run") -> None:
    spec, setup, path = job.spec, job.spec.setup, job.folder / files.MODEL_FILE
    source, config, last = setup.backbone, run.method.config, run.context(len(run.lessons) - 1)
    card = ModelCard(
        run=job.id,
        method=MethodRecord.of(spec.method),
        config={key: value for key, value in as_plain(config).items() if key in setting_fields(type(config))},
        seed=spec.seed,
        tasks=last.index + 1,
        classes=list(last.class_names),
        pipeline=job.pipeline,
        whites=dict(setup.dataset.levels),
        precision=run.method.backbone.compute_mode.name,
        backbone=replace(source.info, address=""),
        weights=source.fingerprint,
        architecture=source.architecture,
        calibration=run.calibration,
        blueprint=source.pretrained_network if spec.pretrained else source.network,
    )
    try:
        state, logits = run.state.capture(whole=True), logits_of_patterns(run.method, setup.pipeline.size)
        learnt = (setup.model.learnt if setup.model else LearntImages()).plus(job.stream.train)
        SavedModel(path, card, state, logits, learnt).write(run.method)
    except OSError:
        raise
    except Exception as error:  # The scores stand, whatever the method's own code raises.
        cause = str(error) if isinstance(error, StateError) else spec.method.explain(error)
        log.warning("%s: the model cannot be saved. %s `clbench check` says more.", spec.title, cause)
        path.unlink(missing_ok=True)


def _mistakes(job: Job, predicted: np.ndarray) -> list[files.Mistake]:
    """The most frequent confusions first, in turns."""
    test, dataset = job.stream.test, job.spec.setup.dataset
    pairs: dict[tuple[int, int], list[int]] = {}
    for at in np.flatnonzero((predicted != test.labels) & (predicted != NOT_SEEN)).tolist():
        pairs.setdefault((int(test.labels[at]), int(predicted[at])), []).append(at)
    frequent = sorted(pairs.values(), key=len, reverse=True)[: files.MAX_EXAMPLES // 2]
    turns = sorted((turn, rank, at) for rank, each in enumerate(frequent) for turn, at in enumerate(each))
    chosen = [at for _, _, at in sorted(turns[: files.MAX_EXAMPLES], key=lambda turn: turn[1])]
    paths = dataset.files("test") if dataset.is_own else []
    return [
        files.Mistake(
            label=int(test.labels[at]),
            predicted=int(predicted[at]),
            file=os.fsencode(Path(paths[test.rows[at]][0]).name).decode(errors="replace") if paths else "",
            jpeg=files.thumbnail(pixels),
        )
        for at, pixels in zip(chosen, test.read(chosen), strict=True)
    ]
