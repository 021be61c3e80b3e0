"""Tiny runs: six digit classes in tasks of 3, 1 and 2, on networks of a few thousand weights."""

import itertools
import textwrap
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import clbench
from clbench.learning.checkpoints import Checkpoints, SnapshotPolicy
from clbench.learning.state import digest, load_tree, tensors_in
from clbench.learning.task import Task
from clbench.plugins.loader import load_method
from clbench.plugins.registry import built_in_methods
from clbench.runner.plan import prepare, specs_of
from clbench.runner.request import RunRequest
from clbench.runner.run import Host, Run

METHODS = built_in_methods()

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

PRETRAINING_TOML = """
name = "tiny"
scenario = "pretraining"
dataset = "digits"
task_sizes = [4, 2]
class_order = [4, 0, 7, 1, 3, 6]
train_per_class = 10
test_per_class = 5
seeds = [1993]
backbone = "tiny-resnet"
input = { image_size = 16, test_crop = 1.0 }
recipe = { epochs = 2, batch_size = 8, batchnorm = "updating", schedule = "cosine" }

[stages]
budgets = [44, 100]
probes = ["probe.toml"]
probe = { method = "linear" }

[stages.objective_recipes.semppl]
optimizer = "lars"
ssl = { hidden = 16, projection = 8, large_views = 2, label_fraction = 0.5 }
"""
PROBE_TOML = """
scenario = "probe"
dataset = "digits"
tasks = 1
class_order = [2, 5, 8]
group = "natural"
train_per_class = 10
test_per_class = 5
validation_share = 0.2
rates = [0.1, 0.001]
betas = [0.1, 1.0]
seeds = [1993, 1996]
input = { image_size = 16 }
recipe = { epochs = 1 }
scratch = { epochs = 1 }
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

    def request(self, method, **options):
        defaults = {"benchmark": self.benchmark, "data_root": self.folder, "out": self.out, "device": "cpu"}
        return RunRequest(method, **defaults | options)

    def for_pretraining(self):
        write(self.folder / "probe.toml", PROBE_TOML)
        write(self.benchmark, PRETRAINING_TOML)
        return self

    def start(
        self, method, *, backbone=None, overrides=None, seed=1993, device="cpu", precision="auto", **settings
    ):
        """A run that has learnt nothing yet. Write `align.tau` as `align__tau`."""
        settings = {key.replace("__", "."): value for key, value in settings.items()}
        options = {"backbone": backbone, "overrides": overrides, "settings": settings, "device": device}
        plan = prepare(self.request(method, precision=precision, **options))
        specs = specs_of(plan.setups[0], [(plan.methods[0], settings)], seed)
        # A strategy starts without its parent here.
        spec = replace([spec for spec in specs if not spec.setup.is_probe][-1], parent=None)
        checkpoints = Checkpoints(self.folder / f"checkpoints-{next(self._numbers)}", SnapshotPolicy())
        return Run(plan.load(spec), Host(plan.device, self.folder / "features"), checkpoints)

    def trained(self, method, tasks=None, **options):
        run = self.start(method, **options)
        for index in range(tasks or len(run.lessons)):
            run.learn(index)
        return run


def backbone_for(*methods):
    """The quickest tiny network that they all run on."""
    needs = {need for method in methods for need in load_method(method).cls.needs}
    if clbench.Need.TEXT in needs:
        return "tiny-clip"
    return "tiny-vit" if clbench.Need.VIT in needs else "tiny-resnet"


def open_task(run, index):
    """The task as `learn` would get it."""
    return Task(run.context(index), *run.stream.training_images(run.lessons[index].part.rows))


def batch_of(task, size=8):
    return task._batch(torch.arange(min(size, len(task))).numpy(), ("test",), augment=True)


def weights(module):
    return digest(module.state_dict())


def held_out_inputs(run):
    return run.transform.plain(run.stream.test.read(range(len(run.stream.test))))


def final_state(report_or_folder):
    """Every tensor of a run that kept its checkpoints, those of its memory included."""
    folder = report_or_folder if isinstance(report_or_folder, Path) else report_or_folder.folders[0]
    values = load_tree(max((folder / "checkpoints").glob("after-task-*")))["method"]["values"]
    return {
        f"{key}.{number}": tensor
        for key, value in values.items()
        for number, tensor in enumerate(tensors_in(value))
    }


def write_predictions(folder, labels, predictions):
    """In format 1, whose groups follow from the labels."""
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(
        folder / "predictions.npz", labels=labels.astype(np.int32), predictions=predictions.astype(np.int32)
    )
