"""Takes one method through a stream of tasks, from wherever its checkpoints left off."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch

from clbench.backbones.model import Backbone
from clbench.files import fingerprint
from clbench.learning import distributed
from clbench.learning.checkpoints import Checkpoints, load_checkpoint
from clbench.learning.context import TaskContext
from clbench.learning.device_images import ResidentImages
from clbench.learning.frozen import FeatureCache
from clbench.learning.journal import Journal
from clbench.learning.meter import Meter
from clbench.learning.method import Method, Need
from clbench.learning.method_state import LoadedWeights, MethodState
from clbench.learning.randomness import random_at, seed_globals
from clbench.learning.state import FORMAT_VERSION, StateError, digest, save_tree, state_bytes
from clbench.learning.task import Task
from clbench.learning.transforms import Transform
from clbench.progress import progress_bar
from clbench.protocol.scenarios.base import TaskSpec
from clbench.protocol.stream import NOT_SEEN
from clbench.results import identity
from clbench.results.intervals import FEW_TEST_IMAGES
from clbench.results.metrics import accuracy_by_task, scores
from clbench.results.store import write_predictions
from clbench.runner.advice import advise_on_head
from clbench.runner.environment import peak_memory
from clbench.runner.evaluate import is_batch_independent, logits_for
from clbench.runner.hardware import choose_compute_mode, prepare_network
from clbench.runner.memory_limits import images_in_memory
from clbench.runner.parents import SuppliedParent, hand_on, inherit
from clbench.runner.spec import RunSpec

BATCH_CHECK_IMAGES = 16

log = logging.getLogger(__name__)


def build_method(spec: RunSpec, *, rehearsal: bool = False) -> Method:
    return _method_on(_backbone_of(spec, rehearsal=rehearsal), spec)


def build_with_weights(spec: RunSpec) -> tuple[Method, LoadedWeights]:
    backbone = _backbone_of(spec)
    loaded = LoadedWeights(backbone, reloadable=spec.reloads_weights)
    return _method_on(backbone, spec), loaded


def _backbone_of(spec: RunSpec, *, rehearsal: bool = False) -> Backbone:
    seed_globals(spec.seed, "backbone")
    return spec.build_backbone(rehearsal=rehearsal)


def _method_on(backbone: Backbone, spec: RunSpec) -> Method:
    seed_globals(spec.seed, "method")
    method = spec.method.cls(backbone, spec.config)
    if isinstance(spec.parent, SuppliedParent) and spec.parent.backbone:
        method.notes.append("Stage A was a backbone alone, so the head and all else started afresh.")
    return method


class Run:
    predictions: list[torch.Tensor]
    """After each task, the official label predicted for each test image."""

    def __init__(
        self,
        spec: RunSpec,
        device: torch.device,
        checkpoints: Checkpoints,
        feature_folder: Path,
        journal: Journal | None = None,
    ) -> None:
        self.feature_folder, self.journal = feature_folder, journal or Journal()
        self.spec, self.device, self.checkpoints = spec, device, checkpoints
        self.stream, self.split, self.tasks = spec.stream, spec.stream.split, spec.tasks
        self.transform = Transform(spec.setup.framed_pipeline, device)
        self.resident_train = ResidentImages(self.stream.train, device)
        self.resident_test = ResidentImages(self.stream.test, device)
        self.shared_folder = spec.shared_training
        """Through it, runs that would train alike, and only once, share that training."""
        self._start_afresh()

    def learn_remaining(self) -> None:
        """The loop. Every scenario runs through it."""
        with progress_bar(self.spec.title, len(self.tasks), self.tasks_done) as advance:
            for index in range(self.tasks_done, len(self.tasks)):
                self._learn_or_reuse(index)
                self.score(index)
                self.save(index)
                advance(1)

    def learn(self, index: int) -> None:
        task, context, parent = self.tasks[index], self.context(index), self.spec.parent
        if index == 0 and self.spec.inherits and parent and parent.folder:
            known = len(self.split.tasks[0])
            inherit(self.method, parent.folder, known, self.device, supplied=not self.spec.requires)
        if Need.HISTORY in self.method.needs:
            context.history = [self.stream.training_images(earlier.own) for earlier in self.tasks[:index]]
        seed_globals(self.spec.seed, context.index, "learn")
        self.method.train()
        try:
            with self.meter.watching(), self.meter.phase("method"):
                self.method.learn(Task(context, *self.stream.training_images(task.visible)))
        except (IndexError, RuntimeError) as error:
            advise_on_head(error, self.method, task.classes)
            raise
        finally:
            context.closed = True
        self.method.zero_grad()
        self._charge_state(task, context)
        if index == len(self.tasks) - 1:
            self.features.require_unchanged(self.method.backbone)

    def score(self, index: int) -> None:
        rows, stream = self.predict(index), self.stream
        self.predictions += map(torch.from_numpy, rows)
        correct, tested = rows[-1] == stream.test.labels, rows[-1] != NOT_SEEN
        by_task = accuracy_by_task(stream.test_tasks, correct, stream.test_tasks[tested].max() + 1)
        line, figures = stream.scenario.progress(self.split, by_task, float(100 * correct[tested].mean()))
        self.journal.figures("accuracy", len(self.predictions) - 1, self.meter.counts.steps, **figures)
        log.info("  %s%s", line, f" ({tested.sum()} test images)" * bool(tested.sum() < FEW_TEST_IMAGES))

    def predict(self, index: int) -> list[np.ndarray]:
        tests, stream = self.tasks[index].tests, self.stream
        tested = stream.tested([evaluation for row in tests for evaluation in row])
        before = self.meter.counts.eval_flops
        logits = logits_for(self.context(index), stream.test.select(tested), self.resident_test)
        self.meter.counts.prediction_flops = (self.meter.counts.eval_flops - before) / len(logits)
        return [stream.predict(row, logits.float().numpy(), tested) for row in tests]

    def save(self, index: int) -> None:
        self.tasks_done = index + 1
        content = self._state() | {"predictions": self.predictions, "stages_done": self.tasks_done}
        with self.meter.phase("saving"):
            self.checkpoints.save_task(index, content)

    def resume(self) -> None:
        if saved := self.checkpoints.load_latest_task(len(self.tasks)):
            self._restore(saved)
            self.predictions, self.tasks_done = saved["predictions"], saved["stages_done"]

    def _build(self) -> tuple[Method, LoadedWeights]:
        return build_with_weights(self.spec)

    def _start_afresh(self) -> None:
        self.meter = Meter()
        self._adopt(*self._build())
        self.spec.take_over(self.state, self.device)
        method = self.spec.method
        self.features = FeatureCache(
            self.feature_folder,
            self.transform,
            self.meter,
            identity.ENGINE_VERSION,
            fingerprint(
                [method.fingerprint, method.versions, self.spec.configuration.plain(), method.inputs]
            ),
            None if self.method.trains_backbone else digest(self.method.backbone.state_dict()),
            self.spec.setup.execution.micro_batch,
        )
        self.predictions = []
        self.tasks_done = 0

    def _adopt(self, method: Method, loaded: LoadedWeights) -> None:
        """Put it on the device, in its layout and at its precision."""
        images = self.spec.budget or len(self.stream.train) * getattr(self.spec.config, "epochs", 0)
        compute_mode = choose_compute_mode(self.spec.setup.execution, self.device, method.backbone, images)
        prepare_network(method.to(self.device), compute_mode)
        self.method, self.loaded, self.state = method, loaded, MethodState(method, loaded)

    def run(self) -> bool:
        """Learn and score the remaining tasks, and return the outcome of the batch check."""
        self.learn_all()
        if (spent := self.meter.counts.train_images) < (budget := self.spec.budget or 0):
            self.method.notes.append(f"It trained on only {spent:,} of its {budget:,} images.")
        mixed = random_at(self.spec.seed, "batch check").permutation(len(self.stream.test))
        images = self.transform.plain(self.stream.test.read(mixed[:BATCH_CHECK_IMAGES]))
        with self.meter.phase("evaluation"):
            return is_batch_independent(self.method, images)

    def learn_all(self) -> None:
        try:
            self.resume()
            self.learn_remaining()
        except StateError as error:
            log.warning("%s cannot resume, so it starts again. %s", self.spec.title, error)
            self.checkpoints.discard_states()
            self._start_afresh()
            self.learn_remaining()

    def scores(self, *, complete: bool) -> dict[str, Any]:
        """This run's part of its result."""
        predictions = np.array([row.numpy() for row in self.predictions])
        return scores(self.spec.identity, self.stream.test.labels, predictions, complete=complete)

    def write_outputs(self) -> None:
        hand_on(self.method, self.spec.folder, self.spec.hands_on)
        write_predictions(self.spec.folder, self.stream.test.labels, torch.stack(self.predictions).numpy())

    @property
    def steps_taken(self) -> int:
        """In all attempts, the lost steps included."""
        return self.checkpoints.steps_taken

    def context(self, index: int) -> TaskContext:
        task, dataset = self.tasks[index], self.spec.setup.dataset
        labels = np.unique(self.stream.training_images(task.own)[1])
        return TaskContext(
            method=self.method,
            state=self.state,
            seed=self.spec.seed,
            index=self.spec.earlier_tasks + index,
            count=self.spec.task_count,
            class_count=self.spec.class_count,
            classes=task.classes,
            class_names=dataset.classes_of(self.split.official(range(task.classes.stop))),
            revisited=tuple(labels[labels < task.classes.start].tolist()),
            transform=self.transform,
            meter=self.meter,
            checkpoints=self.checkpoints,
            feature_cache=self.features,
            journal=self.journal,
            resident=self.resident_train,
            micro_batch=self.spec.setup.execution.micro_batch,
            budget=task.budget,
        )

    def _learn_or_reuse(self, index: int) -> None:
        """A reused network is charged as if trained, so a run's cost does not depend on the others."""
        network = self.shared_folder and self.shared_folder / "network.safetensors"
        if network and (saved := load_checkpoint(network)):
            log.info("  scoring the network that was trained for %s", saved["trained_for"])
            return self._restore(saved)
        self.learn(index)
        if network and distributed.is_main():
            save_tree(
                network, self._state() | {"trained_for": self.spec.setup.benchmark.name}, FORMAT_VERSION
            )

    def _charge_state(self, task: TaskSpec, context: TaskContext) -> None:
        counts = self.meter.counts
        counts.backbone_bytes = self.loaded.bytes
        counts.state_bytes = max(counts.state_bytes, state_bytes(self.method) + context.history_bytes)
        recalled = len(self.stream.training_images(range(task.own.stop))[0]) if context.history_bytes else 0
        kept = images_in_memory(self.method, context, self.spec.configuration.plain().get("memory_size", 0))
        counts.memory_images = max(counts.memory_images, kept + recalled)

    def _state(self) -> dict[str, Any]:
        counts = self.meter.counts
        counts.peak_memory_bytes = max(counts.peak_memory_bytes, peak_memory(self.device))
        return {"method": self.state.capture(), "meter": self.meter.state()}

    def _restore(self, saved: dict[str, Any]) -> None:
        self.state.restore(saved["method"], self.device)
        self.meter.restore(saved["meter"])
