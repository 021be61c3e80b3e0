"""One stage of continual pretraining: a single call of `learn`, with a budget of images."""

import logging
import shutil
from typing import Any

import torch
from safetensors import SafetensorError

from clbench.errors import RunError
from clbench.learning.context import TaskContext
from clbench.learning.method import Method
from clbench.learning.state import capture, load_tree, restore, save_tensors, save_tree
from clbench.protocol.registry import find_benchmark
from clbench.results.metrics import in_distribution
from clbench.runner.evaluate import logits_for
from clbench.runner.loop import Run, build_method
from clbench.runner.pretraining_jobs import BACKBONE_FILE, PROBES_FOLDER, STATE_FILE, StageSpec

log = logging.getLogger(__name__)


class StageRun(Run):
    spec: StageSpec

    def _stages(self) -> list[range]:
        return [self.split.tasks[self.spec.data != "A"]]

    def _build(self) -> Method:
        method = build_method(self.spec)
        if self.spec.continues and not self.spec.previous_folder:
            method.notes.append("Stage A was a backbone alone, so the head and all else started afresh.")
        return method

    def _planned_images(self) -> int:
        return self.spec.budget

    def _visible(self, context: TaskContext) -> range:
        return range(context.classes.stop) if self.spec.data == "A+B" else context.classes

    def context(self, index: int) -> TaskContext:
        context = super().context(index)
        context.budget = self.spec.budget
        return context

    def learn(self, index: int) -> None:
        inherit(self.method, self.spec, self.device)
        super().learn(index)

    def score(self, index: int) -> None:
        test = self.stream.test
        logits = logits_for(self.context(index), test).float().numpy()
        self.predictions = [torch.from_numpy(self._predict(logits, test.labels))]
        scores = in_distribution(self.split, test.labels, self.predictions[0].numpy())
        self.journal.figures(
            "accuracy",
            index,
            self.meter.counts.steps,
            **{f"accuracy_{part}": value for part, value in scores},
        )
        log.info("  on A's classes %.1f%%, on B's %.1f%%, on all %.1f%%", scores.a, scores.b, scores.all)

    def scores(self, *, complete: bool) -> dict[str, Any]:
        labels = self.stream.test.labels
        probes = map(find_benchmark, self.spec.setup.own_stages.probes)
        if complete and (spent := self.meter.counts.train_images) < self.spec.budget:
            self.method.notes.append(f"It trained on only {spent:,} of its {self.spec.budget:,} images.")
        return {
            "accuracy": [],
            "metrics": None,
            "in_distribution": in_distribution(self.split, labels, self.predictions[0].numpy())
            if complete
            else None,
            "probe_groups": {probe.name: probe.group for probe in probes},
        }

    def write_outputs(self) -> None:
        folder = self.spec.folder
        # They measured the weights of an earlier attempt.
        shutil.rmtree(folder / PROBES_FOLDER, ignore_errors=True)
        super().write_outputs()
        save_tensors(folder / BACKBONE_FILE, self.method.backbone.net.state_dict())
        if self.spec.is_stage_a:
            save_tree(folder / STATE_FILE, capture(self.method))


def inherit(method: Method, spec: StageSpec, device: torch.device) -> None:
    """Stage A's state, for the parts that both have: the backbone, the head, and an objective's networks."""
    if spec.previous_folder is None:
        return
    path = spec.previous_folder / STATE_FILE
    try:
        saved = load_tree(path)
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise RunError(f"Cannot read {path} ({error}). Delete it to train stage A again.") from None
    for name, part in method.named_children():
        prefix, own = f"{name}.", part.state_dict()
        values, trainable = (
            {key.removeprefix(prefix): item for key, item in saved[kind].items() if key.startswith(prefix)}
            for kind in ("values", "trainable")
        )
        if own and not values and spec.stage_a is None:
            method.notes.append(f"The stage A that was supplied has no `{name}`, so that started afresh.")
        if not (own and values):
            continue
        sized = [(key, tensor) for key, tensor in part.named_parameters() if tensor.numel()]
        if values.keys() != own.keys() or any(values[key].shape != tensor.shape for key, tensor in sized):
            raise RunError(
                f"The `{name}` of stage A does not fit that of {spec.method.name}. Use the settings that "
                f"stage A was trained with, or give --stage-a its {BACKBONE_FILE} alone."
            )
        restore(part, {"values": values, "trainable": trainable}, device)
    classes = len(spec.stream.split.tasks[0])
    if sum(getattr(method.head, "task_sizes", [classes])) != classes:
        raise RunError(f"Stage A's head does not have A's {classes} classes. Give its {BACKBONE_FILE} alone.")
