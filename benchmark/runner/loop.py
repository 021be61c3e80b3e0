"""Takes one method through a stream of tasks, from wherever its checkpoints left off."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch

from clbench.data.images import ImageSet, Indices
from clbench.files import fingerprint
from clbench.learning import distributed
from clbench.learning.checkpoints import Checkpoints, load_checkpoint
from clbench.learning.context import TaskContext
from clbench.learning.device_images import ResidentImages
from clbench.learning.frozen import FeatureCache
from clbench.learning.journal import Journal
from clbench.learning.meter import Meter
from clbench.learning.method import Method, Need
from clbench.learning.randomness import random_at, seed_globals
from clbench.learning.state import StateError, capture, digest, restore, save_tree, state_bytes
from clbench.learning.task import Task
from clbench.learning.transforms import Transform
from clbench.progress import progress_bar
from clbench.results.metrics import accuracy_matrix, summarise
from clbench.results.store import NOT_SEEN, write_predictions
from clbench.runner.advice import advise_on_head
from clbench.runner.environment import peak_memory
from clbench.runner.evaluate import is_batch_independent, logits_for, predict
from clbench.runner.hardware import choose_compute_mode, prepare_network
from clbench.runner.memory_limits import images_in_memory
from clbench.runner.spec import RunSpec

BATCH_CHECK_IMAGES = 16

log = logging.getLogger(__name__)


def build_method(spec: RunSpec, *, rehearsal: bool = False) -> Method:
    seed_globals(spec.seed, "backbone")
    backbone = spec.build_backbone(rehearsal=rehearsal)
    seed_globals(spec.seed, "method")
    return spec.method.cls(backbone, spec.config)


def stages_of(spec: RunSpec) -> list[range]:
    """The classes of each call of `learn`."""
    split = spec.stream.split
    return [range(len(split.class_order))] if spec.method.cls.sees == "all" else split.tasks


class Run:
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
        self.stream, self.split = spec.stream, spec.stream.split
        self.transform = Transform(spec.setup.pipeline, device)
        self.resident_train = ResidentImages(self.stream.train, device)
        self.resident_test = ResidentImages(self.stream.test, device)
        self.shared_network: Path | None = None
        """A file through which runs that would train alike, and only once, share that training."""
        self.stages = self._stages()
        self._start_afresh()

    def _stages(self) -> list[range]:
        return stages_of(self.spec)

    def _build(self) -> Method:
        return build_method(self.spec)

    def _start_afresh(self) -> None:
        self.meter = Meter()
        self.method = self._placed(self._build())
        self.features = FeatureCache(
            self.feature_folder,
            self.transform,
            self.meter,
            fingerprint(
                [self.spec.method.fingerprint, self.spec.method.versions, self.spec.configuration.plain()]
            ),
            None if self.method.trains_backbone else digest(self.method.backbone.state_dict()),
            self.spec.setup.execution.micro_batch,
        )
        self.predictions: list[torch.Tensor] = []
        """After each task, the official label predicted for each test image."""
        self.stages_done = 0

    def _placed(self, method: Method) -> Method:
        """On the device, in its layout and at its precision."""
        weights = sum(parameter.numel() for parameter in method.backbone.parameters())
        compute_mode = choose_compute_mode(
            self.spec.setup.execution, self.device, weights, self._planned_images()
        )
        prepare_network(method.to(self.device), compute_mode)
        return method

    def _planned_images(self) -> int:
        return len(self.stream.train) * getattr(self.spec.config, "epochs", 0)

    def run(self) -> bool:
        """Learn and score the remaining tasks, and return the outcome of the batch check."""
        self.learn_all()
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
        accuracy = accuracy_matrix(self.split, self.stream.test.labels, predictions)
        metrics = summarise(accuracy, self.spec.identity.test_counts) if complete else None
        return {"accuracy": accuracy, "metrics": metrics}

    def write_outputs(self) -> None:
        write_predictions(self.spec.folder, self.stream.test.labels, torch.stack(self.predictions).numpy())

    @property
    def steps_taken(self) -> int:
        """In all attempts, the lost steps included."""
        return self.checkpoints.steps_taken

    def resume(self) -> None:
        saved = self.checkpoints.load_latest_task(len(self.stages))
        if saved is not None:
            restore(self.method, saved["method"], self.device)
            self.meter.restore(saved["meter"])
            self.predictions, self.stages_done = saved["predictions"], saved["stages_done"]

    def learn_remaining(self) -> None:
        with progress_bar(self.spec.title, len(self.stages), self.stages_done) as advance:
            for index in range(self.stages_done, len(self.stages)):
                self._learn_or_reuse(index)
                self.score(index)
                self.save(index)
                advance(1)

    def _learn_or_reuse(self, index: int) -> None:
        """A reused network is charged as if trained, so a run's cost does not depend on the others."""
        if self.shared_network and (saved := load_checkpoint(self.shared_network)):
            log.info("  scoring the network that was trained for %s", saved["trained_for"])
            restore(self.method, saved["method"], self.device)
            self.meter.restore(saved["meter"])
            return
        self.learn(index)
        if self.shared_network and distributed.is_main():
            self._note_peak_memory()
            content = {"method": capture(self.method), "meter": self.meter.state()}
            save_tree(self.shared_network, content | {"trained_for": self.spec.setup.benchmark.name})

    def share_training(self, folder: Path) -> None:
        self.shared_network = folder / "network.safetensors"

    def context(self, index: int) -> TaskContext:
        return TaskContext(
            method=self.method,
            seed=self.spec.seed,
            index=index,
            classes=self.stages[index],
            transform=self.transform,
            meter=self.meter,
            checkpoints=self.checkpoints,
            feature_cache=self.features,
            journal=self.journal,
            resident=self.resident_train,
            micro_batch=self.spec.setup.execution.micro_batch,
        )

    def _visible(self, context: TaskContext) -> range:
        return range(context.classes.stop) if self.spec.method.cls.sees == "earlier" else context.classes

    def _training_images(self, classes: range) -> tuple[ImageSet, Indices]:
        images = self.stream.train.of_classes(self.split.official(classes))
        return images, self.split.arrival(images.labels)

    def learn(self, index: int) -> None:
        context = self.context(index)
        if Need.HISTORY in self.method.needs:
            context.history = list(map(self._training_images, self.stages[:index]))
        seed_globals(self.spec.seed, index, "learn")
        self.method.train()
        try:
            with self.meter.watching(), self.meter.phase("method"):
                self.method.learn(Task(context, *self._training_images(self._visible(context))))
        except (IndexError, RuntimeError) as error:
            advise_on_head(error, self.method, context.classes)
            raise
        finally:
            context.closed = True
        self.method.zero_grad()
        counts = self.meter.counts
        counts.state_bytes = max(counts.state_bytes, state_bytes(self.method) + context.history_bytes)
        recalled = len(self._training_images(range(context.classes.stop))[0]) if context.history_bytes else 0
        kept = images_in_memory(context, self.spec.configuration.plain().get("memory_size", 0))
        counts.memory_images = max(counts.memory_images, kept + recalled)
        if index == len(self.stages) - 1:
            self.features.require_unchanged(self.method.backbone)

    def score(self, index: int) -> None:
        """A method that saw all tasks at once is scored after each, with the later classes left out."""
        context, test = self.context(index), self.stream.test
        arrival = self.split.arrival(test.labels)
        seen = arrival < context.classes.stop
        logits = logits_for(context, test.select(seen), self.resident_test).float().numpy()
        for classes in self.split.tasks:
            if classes.start in context.classes:
                row, arrived = np.full(len(test), NOT_SEEN), arrival < classes.stop
                row[arrived] = self._predict(logits[arrived[seen], : classes.stop], test.labels[arrived])
                self.predictions.append(torch.from_numpy(row))
        accuracy = 100 * np.mean(self.predictions[-1].numpy()[seen] == test.labels[seen])
        self.journal.figures(
            "accuracy", len(self.predictions) - 1, self.meter.counts.steps, accuracy=float(accuracy)
        )
        log.info("  after task %d of %d: %.1f%%", len(self.predictions), len(self.split.tasks), accuracy)

    def _predict(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        task_known = self.spec.setup.benchmark.scenario == "task-incremental"
        return predict(logits, labels, self.split, task_known=task_known)

    def save(self, index: int) -> None:
        self.stages_done = index + 1
        self._note_peak_memory()
        content = {
            "method": capture(self.method),
            "meter": self.meter.state(),
            "predictions": self.predictions,
            "stages_done": self.stages_done,
        }
        with self.meter.phase("saving"):
            self.checkpoints.save_task(index, content)

    def _note_peak_memory(self) -> None:
        counts = self.meter.counts
        counts.peak_memory_bytes = max(counts.peak_memory_bytes, peak_memory(self.device))
