"""What a finished run keeps besides its scores: the model, a plug-in's source, and examples of mistakes."""

import logging
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from clbench.learning.state import StateError
from clbench.models.method_code import MethodRecord, trust
from clbench.models.saved import ModelCard, SavedModel, witness_of
from clbench.plugins.inputs import read_inputs
from clbench.protocol.settings import as_plain, setting_fields
from clbench.protocol.stream import NOT_SEEN
from clbench.results.mistakes import MAX_EXAMPLES, Mistake, thumbnail, write_mistakes
from clbench.results.store import MODEL_FILE
from clbench.runner.loop import Run

log = logging.getLogger(__name__)


def write_keepsakes(run: Run, *, is_repeat: bool) -> None:
    spec = run.spec
    if spec.setup.evaluated_on != "test":
        return
    if copied := spec.method.code.copy_to(spec.folder, read_inputs(spec.folder)):
        trust(copied)
    if spec.identity.kind == "incremental" and not (spec.is_reference or is_repeat):
        write_mistakes(spec.folder, _mistakes(run))
    # One from an earlier attempt would not match these predictions.
    if spec.saves_model or (spec.folder / MODEL_FILE).exists():
        _save_model(run)


def _save_model(run: Run) -> None:
    spec, setup = run.spec, run.spec.setup
    source, config = setup.backbone, run.method.config
    card = ModelCard(
        run=spec.id,
        method=MethodRecord.of(spec.method),
        config={key: value for key, value in as_plain(config).items() if key in setting_fields(type(config))},
        seed=spec.seed,
        tasks=spec.earlier_tasks + len(run.tasks),
        classes=spec.class_names,
        pipeline=setup.framed_pipeline,
        whites=dict(setup.dataset.whites),
        precision=run.method.backbone.compute_mode.name,
        backbone=replace(source.info, address=""),
        weights=source.fingerprint,
        architecture=source.architecture,
        blueprint=source.weights.blueprint if source.weights and spec.pretrained else source.blueprint,
    )
    try:
        state, witness = run.state.capture(whole=True), witness_of(run.method, setup.pipeline.size)
        learnt = spec.learnt_before.plus(run.stream.train)
        SavedModel(spec.folder / MODEL_FILE, card, state, witness, learnt).write(run.method)
    except OSError:
        raise
    except Exception as error:  # The scores stand, whatever the method's own code raises.
        cause = str(error) if isinstance(error, StateError) else spec.method.explain(error)
        log.warning("%s: the model cannot be saved. %s `clbench check` says more.", spec.title, cause)
        (spec.folder / MODEL_FILE).unlink(missing_ok=True)


def _mistakes(run: Run) -> list[Mistake]:
    """The most frequent confusions first, in turns."""
    test, dataset = run.stream.test, run.spec.setup.dataset
    predicted = run.predictions[-1].numpy()
    wrong = np.flatnonzero((predicted != test.labels) & (predicted != NOT_SEEN))
    pairs: dict[tuple[int, int], list[int]] = {}
    for at in wrong.tolist():
        pairs.setdefault((int(test.labels[at]), int(predicted[at])), []).append(at)
    frequent = sorted(pairs.values(), key=len, reverse=True)[: MAX_EXAMPLES // 2]
    turns = sorted((turn, rank, at) for rank, each in enumerate(frequent) for turn, at in enumerate(each))
    chosen = [at for _, _, at in sorted(turns[:MAX_EXAMPLES], key=lambda turn: turn[1])]
    files = dataset.files("test") if dataset.is_own else []
    return [
        Mistake(
            label=int(test.labels[at]),
            predicted=int(predicted[at]),
            file=os.fsencode(Path(files[test.rows[at]][0]).name).decode(errors="replace") if files else "",
            jpeg=thumbnail(pixels),
        )
        for at, pixels in zip(chosen, test.read(chosen), strict=True)
    ]
