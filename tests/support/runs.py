"""Tiny runs: six digit classes in tasks of 3, 1 and 2, on networks of a few thousand weights."""

import itertools
import textwrap
from pathlib import Path

import torch

import clbench
from clbench.learning.checkpoints import Checkpoints, SnapshotPolicy
from clbench.learning.state import digest
from clbench.learning.task import Task
from clbench.runner.incremental import IncrementalRun
from clbench.runner.plan import Workplace, prepare
from clbench.runner.request import Target

TINY_TOML = """
name = "tiny"
dataset = "digits"
task_sizes = [3, 1, 2]
class_order = [4, 0, 7, 1, 3, 6]
train_per_class = 10
test_per_class = 5
seeds = [1993, 1996]
backbone = "tiny-resnet"
tried_on = ["tiny-resnet", "tiny-vit"]
input = { image_size = 16, test_crop = 1.0 }
recipe = { epochs = 2, batch_size = 8, backbone_lr = 1e-3, schedule = "constant" }
scratch = { epochs = 8, batch_size = 8, lr = 1e-2 }
scratch_tried = true
"""


def write(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text), encoding="utf-8")
    return path


class Lab:
    """Runs methods in a folder of its own, whole or task by task."""

    def __init__(self, folder: Path):
        self.folder = folder
        self.benchmark = write(folder / "tiny.toml", TINY_TOML)
        self.out = folder / "runs"
        self._numbers = itertools.count()

    def run(self, method, **options):
        defaults = {"benchmark": self.benchmark, "seeds": 1993, "out": self.out, "reference": False}
        return clbench.run(method, **({"device": "cpu"} | defaults | options))

    def start(self, method, *, backbone=None, overrides=None, seed=1993, device="cpu", **settings):
        """A run that has learnt nothing yet. Write `align.tau` as `align__tau`."""
        settings = {key.replace("__", "."): value for key, value in settings.items()}
        target = Target(benchmark=self.benchmark, backbone=backbone, overrides=overrides or {})
        plan = prepare(method, target, Workplace(self.folder, self.out, device), [settings])
        job = plan.add(plan.setups[0], plan.methods[0], settings, seed)
        checkpoints = Checkpoints(self.folder / f"checkpoints-{next(self._numbers)}", SnapshotPolicy())
        return IncrementalRun(job, plan.device, checkpoints, self.folder / "features")

    def trained(self, method, tasks=None, **options):
        run = self.start(method, **options)
        for index in range(tasks or len(run.stages)):
            run.learn(index)
        return run


def open_task(run, index):
    """The task as `learn` would get it."""
    images = run.stream.train.of_classes(run.split.official(run.stages[index]))
    return Task(run.lesson(index), images, run.split.arrival(images.labels))


def batch_of(task, size=8):
    return task._batch(torch.arange(min(size, len(task))).numpy(), ("test",), augment=True)


def weights(module):
    return digest(module.state_dict())


def held_out_inputs(run):
    return run.transform.plain(run.stream.test.read(range(len(run.stream.test))))
