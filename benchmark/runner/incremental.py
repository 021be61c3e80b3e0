"""Takes one method through a stream of tasks, from wherever its checkpoints left off."""

import gc
import logging
from pathlib import Path

import numpy as np
import torch

from clbench.files import fingerprint
from clbench.learning.checkpoints import Checkpoints
from clbench.learning.frozen import FeatureCache
from clbench.learning.head import LinearHead
from clbench.learning.memory import Memory, MemoryLimitError
from clbench.learning.meter import Meter
from clbench.learning.method import Method, Need
from clbench.learning.randomness import random_at, seed_globals
from clbench.learning.state import StateError, capture, restore, state_bytes
from clbench.learning.task import Lesson, Task
from clbench.learning.transforms import Transform
from clbench.progress import progress_bar
from clbench.results.store import NOT_SEEN
from clbench.runner.environment import peak_memory
from clbench.runner.evaluate import is_batch_independent, logits_for
from clbench.runner.job import Job

BATCH_CHECK_IMAGES = 16

log = logging.getLogger(__name__)


def build_method(job: Job) -> Method:
    seed_globals(job.seed, "backbone")
    backbone = job.setup.backbone.build(job.setup.pipeline.size, pretrained=job.pretrained)
    seed_globals(job.seed, "method")
    return job.method.cls(backbone, job.config)


def stages_of(job: Job) -> list[range]:
    """The classes of each call of `learn`."""
    split = job.stream.split
    return [range(len(split.class_order))] if job.method.cls.sees == "all" else split.tasks


class IncrementalRun:
    def __init__(
        self, job: Job, device: torch.device, checkpoints: Checkpoints, feature_folder: Path
    ) -> None:
        self.feature_folder = feature_folder
        self.job, self.device, self.checkpoints = job, device, checkpoints
        self.stream, self.split = job.stream, job.stream.split
        self.transform = Transform(job.setup.pipeline, device)
        self.stages = stages_of(job)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.meter = Meter()
        self.method = build_method(self.job).to(self.device)
        self.predictions: list[torch.Tensor] = []
        """After each task, the official label predicted for each test image."""
        self.stages_done = 0

    def run(self) -> bool:
        """Learn and score the remaining tasks, and return the outcome of the batch check."""
        try:
            self.resume()
            self.learn_remaining()
        except StateError as error:
            log.warning("%s cannot resume, so it starts again. %s", self.job.title, error)
            self.checkpoints.discard_states()
            self._start_afresh()
            self.learn_remaining()
        mixed = random_at(self.job.seed, "batch check").permutation(len(self.stream.test))[
            :BATCH_CHECK_IMAGES
        ]
        return is_batch_independent(self.method, self.transform.plain(self.stream.test.read(mixed)))

    def resume(self) -> None:
        saved = self.checkpoints.load_latest_task(len(self.stages))
        if saved is not None:
            restore(self.method, saved["method"], self.device)
            self.meter.restore(saved["meter"])
            self.predictions, self.stages_done = saved["predictions"], saved["stages_done"]

    def learn_remaining(self) -> None:
        with progress_bar(self.job.title, len(self.stages), self.stages_done) as advance:
            for index in range(self.stages_done, len(self.stages)):
                self.learn(index)
                self.score(index)
                self.save(index)
                advance(1)

    def lesson(self, index: int) -> Lesson:
        method_key = fingerprint([self.job.method.fingerprint, self.job.identity.config])
        cache = FeatureCache(self.feature_folder, self.transform, self.meter, method_key)
        classes = self.stages[index]
        return Lesson(
            self.method, self.job.seed, index, classes, self.transform, self.meter, self.checkpoints, cache
        )

    def learn(self, index: int) -> None:
        lesson = self.lesson(index)
        visible = range(lesson.classes.stop) if self.job.method.cls.sees == "earlier" else lesson.classes
        images = self.stream.train.of_classes(self.split.official(visible))
        seed_globals(self.job.seed, index, "learn")
        self.method.train()
        try:
            with self.meter.watching():
                self.method.learn(Task(lesson, images, self.split.arrival(images.labels)))
        except (IndexError, RuntimeError) as error:
            head = self.method.head
            if isinstance(head, LinearHead) and sum(head.task_sizes) == lesson.classes.start:
                error.add_note("The head has not grown: does learn call self.head.grow(len(task.classes))?")
            raise
        finally:
            lesson.closed = True
        self.method.zero_grad()
        counts = self.meter.counts
        counts.state_bytes = max(counts.state_bytes, state_bytes(self.method))
        counts.memory_images = max(counts.memory_images, self._images_in_memory(lesson))

    def score(self, index: int) -> None:
        """A method that saw all tasks at once is scored after each, with the later classes left out."""
        lesson, test = self.lesson(index), self.stream.test
        arrival, official = self.split.arrival(test.labels), np.array(self.split.class_order)
        seen = arrival < lesson.classes.stop
        logits = logits_for(lesson, test.select(seen)).float().numpy()
        for classes in self.split.tasks:
            if classes.start in lesson.classes:
                row, arrived = np.full(len(test), NOT_SEEN), arrival < classes.stop
                row[arrived] = official[logits[arrived[seen], : classes.stop].argmax(axis=1)]
                self.predictions.append(torch.from_numpy(row))
        accuracy = 100 * np.mean(self.predictions[-1].numpy()[seen] == test.labels[seen])
        log.info("  after task %d of %d: %.1f%%", len(self.predictions), len(self.split.tasks), accuracy)

    def save(self, index: int) -> None:
        self.stages_done = index + 1
        self.meter.counts.peak_memory_bytes = max(
            self.meter.counts.peak_memory_bytes, peak_memory(self.device)
        )
        content = {
            "method": capture(self.method),
            "meter": self.meter.state(),
            "predictions": self.predictions,
            "stages_done": self.stages_done,
        }
        self.checkpoints.save_task(index, content)

    def _images_in_memory(self, lesson: Lesson) -> int:
        lesson.filled_memories.difference_update(self.method.modules())
        if lesson.filled_memories:
            # One that was only a local variable of learn may still await collection.
            gc.collect()
        if lesson.filled_memories:
            raise MemoryLimitError(
                "The method keeps a Memory where no checkpoint or count sees it. Make it an attribute in "
                "__init__, or put several in an nn.ModuleList."
            )
        held = sum(len(part) for part in self.method.modules() if isinstance(part, Memory))
        if held and Need.MEMORY not in self.job.method.cls.needs:
            raise MemoryLimitError(
                "The method keeps images in a Memory without saying so. Declare `needs = "
                "frozenset({Need.MEMORY})` and give its Config a `memory_size`."
            )
        limit = self.job.identity.config.get("memory_size", 0)
        if held > limit:
            raise MemoryLimitError(
                f"The method overfills its memory: it keeps {held} images, and memory_size allows {limit} "
                "in all. Build it as Memory(config.memory_size), and make room with memory.keep(...)."
            )
        return held
