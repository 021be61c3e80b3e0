"""A scenario that clbench does not have needs this one function, and no other edit."""

import numpy as np
import pytest
import torch

import clbench
from clbench.methods.replay import Replay
from clbench.protocol.scenarios import SCENARIOS, scenario
from clbench.protocol.stream import Stream
from support.runs import final_state, open_task, write

TOML = """
name = "toy"
scenario = "strays"
dataset = "digits"
tasks = 3
class_order = [4, 0, 7, 1, 3, 6]
train_per_class = 10
test_per_class = 4
seeds = [1993]
backbone = "tiny-resnet"
input = { image_size = 16 }
recipe = { epochs = 2, batch_size = 4 }
scratch = { epochs = 2, batch_size = 8 }
"""


def strays(benchmark, data, seed):
    """A tenth of the training images move to other tasks. Each task is also tested at its middle."""
    random, task_of = np.random.default_rng(seed), data.split.task_of(data.train.labels)
    moved = random.choice(len(task_of), len(task_of) // 10, replace=False)
    task_of[moved] = (task_of[moved] + random.integers(1, benchmark.tasks, len(moved))) % benchmark.tasks
    rows = [random.permutation(np.flatnonzero(task_of == task)) for task in range(benchmark.tasks)]
    return Stream.of(data, [(task, half) for task, own in enumerate(rows) for half in np.array_split(own, 2)])


@pytest.fixture(autouse=True)
def registered(lab):
    scenario("strays", columns={"Mean over tasks": "avg_acc", "Forgetting": "forgetting"})(strays)
    write(lab.benchmark, TOML)
    yield
    del SCENARIOS["strays"]


def test_a_seeded_tenth_strays_and_each_half_of_a_task_is_tested(lab, monkeypatch):
    given, images, learn = [], [], Replay.learn

    def watched(self, task):
        given.append([task.class_names[label] for label in task.labels])
        images.append(task.map(lambda batch: batch.images))
        learn(self, task)

    monkeypatch.setattr(Replay, "learn", watched)
    report = lab.run("replay")
    (result,), (labels, rows) = report.results, clbench.read_predictions(report.folders[0])
    homes = dict(zip("407136", [0, 0, 1, 1, 2, 2], strict=True))

    assert sum(homes[name] != half // 2 for half, names in enumerate(given) for name in names) == 6
    assert len(torch.cat(images).unique(dim=0)) == 60
    so_far = np.cumsum([len(names) for names in given])
    assert [(test.task, test.images) for test in result.mid_task] == list(enumerate(so_far[::2]))
    task_of = np.array([homes[str(label)] for label in labels])
    assert result.score == pytest.approx(
        np.mean([100 * (rows[-1] == labels)[task_of == at].mean() for at in range(3)])
    )
    lab.run("replay", seeds=1996)
    assert given[6:] != given[:6]


def test_cached_features_follow_the_order_of_the_rows(lab):
    task = open_task(lab.start("ncm"), 0)
    assert task.labels.tolist() != sorted(task.labels.tolist())
    embed = task._context.method.embed
    torch.testing.assert_close(task.features()[0], task.map(lambda batch: embed(batch.images)))


def test_it_resumes_exactly(lab, monkeypatch):
    options, calls, loss = {"keep_checkpoints": True, "snapshot_steps": 2}, iter(range(999)), Replay.loss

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
    assert resumed.results[0].mid_task == unbroken.results[0].mid_task
    assert resumed.results[0].cost.repeated_steps <= 2
    torch.testing.assert_close(final_state(resumed), final_state(unbroken), atol=0, rtol=0)


def test_it_verifies_and_is_on_the_leaderboard(lab):
    replay, scratch = lab.run("replay", reference=True).results
    entry = clbench.submit(lab.out, name="toy", to=lab.folder / "entries", authors=["A"], licence="MIT")
    (verified,) = clbench.verify(entry)
    assert (verified.problems, len(verified.results)) == ([], 2)

    clbench.build_leaderboard(entry.parent, out=lab.folder / "site")
    page = lab.folder / "site" / "benchmark-toy.html"
    assert "Mean over tasks" in page.read_text()
    assert f"{replay.score / scratch.score - 1:+.1%}" in page.read_text()


@pytest.mark.parametrize(
    ("array", "fault"),
    [("groups", "count towards other tasks"), ("mid_task", "not what its predictions give")],
)
def test_verify_rescores_from_the_stored_groups_and_the_tests_in_mid_task(lab, array, fault):
    lab.run("replay")
    entry = clbench.submit(lab.out, name="toy", to=lab.folder / "entries", authors=["A"], licence="MIT")
    (path,) = entry.rglob("predictions.npz")
    stored = dict(np.load(path))
    np.savez(path, **stored | {array: np.roll(stored[array], 4, axis=-1)})
    assert fault in " ".join(clbench.verify(entry)[0].problems)
