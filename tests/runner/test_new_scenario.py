"""A scenario that clbench does not have needs this one file, and no other edit."""

from typing import ClassVar

import numpy as np
import pytest
import torch

import clbench
from clbench.methods.replay import Replay
from clbench.protocol.scenarios.base import SCENARIOS, Scenario
from support.runs import final_state, write

TOML = """
name = "toy"
scenario = "revisits"
dataset = "digits"
tasks = 3
class_order = [4, 0, 7, 1]
train_per_class = 8
test_per_class = 4
seeds = [1993]
backbone = "tiny-resnet"
input = { image_size = 16 }
recipe = { epochs = 2, batch_size = 4 }
scratch = { epochs = 2, batch_size = 8 }
"""


@pytest.fixture(autouse=True)
def revisits(lab):
    class Revisits(Scenario):
        """Every second image of a class arrives one task late. The last task brings no new class."""

        name = "revisits"
        columns: ClassVar = {"Mean over visits": "avg_acc", "Forgetting": "forgetting"}

        def task_sizes(self, classes, tasks):
            return (*super().task_sizes(classes, tasks - 1), 0)

        def task_of(self, split, labels):
            return super().task_of(split, labels) + np.arange(len(labels)) % 2

    write(lab.benchmark, TOML)
    yield
    del SCENARIOS[Revisits.name]


def test_a_later_task_brings_new_images_of_known_classes(lab, monkeypatch):
    given, images, learn = [], [], Replay.learn

    def watched(self, task):
        given.append((task.classes, task.labels.bincount(minlength=4).tolist()))
        images.append(task.map(lambda batch: batch.images))
        learn(self, task)

    monkeypatch.setattr(Replay, "learn", watched)
    report = lab.run("replay")
    (result,), (labels, rows) = report.results, clbench.read_predictions(report.folders[0])

    assert given == [(range(2), [4, 4, 0, 0]), (range(2, 4), [4, 4, 4, 4]), (range(4, 4), [0, 0, 4, 4])]
    assert len(torch.cat(images).unique(dim=0)) == 32
    task_of = np.isin(labels, [7, 1]) + np.arange(16) % 2
    assert (result.task_sizes, result.test_counts) == ([2, 2, 0], [4, 8, 4])
    assert ((rows >= 0) == (task_of <= np.arange(3)[:, None])).all()
    by_task = [100 * (rows[-1] == labels)[task_of == task].mean() for task in range(3)]
    assert result.score == pytest.approx(np.mean(by_task))


def test_it_resumes_exactly(lab, monkeypatch):
    options, calls, loss = {"keep_checkpoints": True, "snapshot_steps": 2}, iter(range(99)), Replay.loss

    def interrupted(self, batch):
        if next(calls) == 9:
            raise KeyboardInterrupt
        return loss(self, batch)

    unbroken = lab.run("replay", out=lab.folder / "unbroken", **options)
    monkeypatch.setattr(Replay, "loss", interrupted)
    with pytest.raises(KeyboardInterrupt):
        lab.run("replay", **options)
    resumed = lab.run("replay", **options)

    assert resumed.plan.runs[0].state == "to resume"
    assert resumed.results[0].cost.repeated_steps <= 2
    torch.testing.assert_close(final_state(resumed), final_state(unbroken), atol=0, rtol=0)


def test_it_verifies_and_is_on_the_leaderboard(lab):
    replay, scratch = lab.run("replay", reference=True).results
    entry = clbench.submit(lab.out, name="toy", to=lab.folder / "entries", authors=["A"], licence="MIT")
    (verified,) = clbench.verify(entry)
    assert (verified.problems, len(verified.results)) == ([], 2)

    clbench.build_leaderboard(entry.parent, out=lab.folder / "site")
    page = lab.folder / "site" / "benchmark-toy.html"
    assert "Mean over visits" in page.read_text()
    assert f"{replay.score / scratch.score - 1:+.1%}" in page.read_text()
