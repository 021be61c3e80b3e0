import re

import pytest

import clbench
from clbench.inspection import check as rules
from support.runs import write

BUILT_IN = [method["name"] for method in clbench.list_methods() if method["origin"] == "built-in"]

HEADER = """
import numpy as np
import torch
from clbench import Memory
from clbench.methods.replay import Replay
from clbench.methods.slow_learner import SlowLearner
"""
VOTES = """
class Wrong(SlowLearner):
    def forward(self, images):
        logits = super().forward(images)
        if self.training:
            return logits
        tasks = torch.arange(len(self.head.task_sizes)).repeat_interleave(torch.tensor(self.head.task_sizes))
        return logits.masked_fill(tasks != tasks[logits.argmax(dim=1)].mode().values, -torch.inf)
"""
VOTES_ON_PROMPTS = """
from clbench.methods.l2p import L2P

class Wrong(L2P):
    def cosines(self, images, keys):
        return super().cosines(images, keys).mean(dim=0).expand(len(images), -1)
"""
HIDES_IMAGES = """
class Wrong(SlowLearner):
    def learn(self, task):
        super().learn(task)
        self.stash = [*getattr(self, "stash", []), task.map(lambda batch: batch.images)]
"""
BUFFERS_IMAGES = """
class Wrong(SlowLearner):
    def learn(self, task):
        super().learn(task)
        self.register_buffer("stash", task.map(lambda batch: batch.images.flatten(1).half()))
"""
HIDES_NUMBERS = HIDES_IMAGES.replace("batch.images)]", "batch.images).tolist()]")
HIDES_IN_A_GLOBAL = """
OLD = {}

class Wrong(SlowLearner):
    def learn(self, task):
        super().learn(task)
        OLD[task.index] = task.map(lambda batch: batch.images)
"""
HIDES_MEMORIES = """
class Wrong(Replay):
    def learn(self, task):
        super().learn(task)
        self.more = [Memory(5)]
        self.more[0].add(task, [0])
"""
MASKS_AND_CENTRES = """
class Wrong(SlowLearner):
    def forward(self, images):
        logits = super().forward(images)
        return logits if self.training else (logits - logits.mean(dim=0)).index_fill(1, torch.tensor(0), -1e9)
"""
BATCH_STATISTICS = """
class Wrong(SlowLearner):
    def embed(self, images):
        return torch.nn.functional.batch_norm(self.backbone(images), None, None, training=True)
"""
NEVER_GROWS = """
from clbench import fit

class Wrong(SlowLearner):
    def learn(self, task):
        fit(task, self.loss, self.parameter_groups())
"""
HONEST = """
class Honest(SlowLearner):
    def __init__(self, backbone, config):
        super().__init__(backbone, config)
        self.register_buffer("visual_prompts", torch.randn(4, 3, 16, 16))
        self.constant, self.losses = torch.ones(5), []

    def loss(self, batch):
        value = super().loss(batch)
        self.losses.append(value.item())
        return value

    def learn(self, task):
        super().learn(task)
        Memory(3).add(task, [0])
"""
LEARNS_FROM_TESTS = """
class Wrong(SlowLearner):
    def __init__(self, backbone, config):
        super().__init__(backbone, config)
        self.register_buffer("centre", torch.zeros(backbone.num_features))

    def embed(self, images):
        features = self.backbone(images)
        self.centre = 0.9 * self.centre + 0.1 * features.detach().mean(dim=0)
        return features - self.centre
"""
OVERFILLS = """
class Wrong(Replay):
    def __init__(self, backbone, config):
        super().__init__(backbone, config)
        self.memory = Memory(2 * config.memory_size)
"""
ADDS_TOO_MANY = """
class Wrong(Replay):
    def learn(self, task):
        super().learn(task)
        self.memory.add(task, range(len(task)))
"""
UNDECLARED_MEMORY = """
class Wrong(SlowLearner):
    def learn(self, task):
        super().learn(task)
        self.memory = Memory(5)
        self.memory.add(task, [0])
"""
UNSEEDED = """
class Wrong(SlowLearner):
    def loss(self, batch):
        return super().loss(batch) * np.random.default_rng().random()
"""
HIDES_A_COUNTER = """
class Wrong(SlowLearner):
    def __init__(self, backbone, config):
        super().__init__(backbone, config)
        self.steps = iter(range(1, 1000))

    def loss(self, batch):
        return super().loss(batch) / next(self.steps)
"""
ASSUMES_EVEN_TASKS = """
class Wrong(SlowLearner):
    def learn(self, task):
        self.head.grow(self.head.task_sizes[0] if task.index else len(task.classes))
"""


@pytest.mark.parametrize("method", [*BUILT_IN, "ewc+align", "bic+align", "dualprompt+align"])
def test_every_built_in_method_passes(method):
    assert [finding for finding in clbench.check(method) if finding.outcome != "passed"] == []


def test_ranpacs_first_phase_passes(cli):
    done = cli("check ranpac --backbone tiny-vit --set projection_width=20")
    assert (done.status, done.out.count("passed")) == (0, len([*rules.RULES, rules.DOMAIN_STREAM]))


@pytest.mark.parametrize(
    ("source", "rule", "context"),
    [
        (VOTES, rules.BATCH, "make every choice per image"),
        (VOTES_ON_PROMPTS, rules.BATCH, "no vote"),
        (MASKS_AND_CENTRES, rules.BATCH, "no vote, mean"),
        (BATCH_STATISTICS, rules.BATCH, "statistics"),
        (HIDES_NUMBERS, rules.VISIBLE, r"self\.stash holds data"),
        (HIDES_IN_A_GLOBAL, rules.VISIBLE, "The global OLD holds data"),
        (HIDES_MEMORIES, rules.MEMORY, "nn.ModuleList"),
        (NEVER_GROWS, rules.UNEVEN, r"self\.head\.grow"),
        (HIDES_IMAGES, rules.VISIBLE, r"self\.stash holds data.*clbench\.Memory"),
        (BUFFERS_IMAGES, rules.MEMORY, r"self\.stash holds images"),
        (LEARNS_FROM_TESTS, rules.EVALUATION, r"changed self\.centre.*if self\.training"),
        (OVERFILLS, rules.MEMORY, r"keeps 24 images.*Memory\(config\.memory_size\)"),
        (ADDS_TOO_MANY, rules.MEMORY, r"memory\.keep(.|\n)*wrong\.py:11"),
        (UNDECLARED_MEMORY, rules.MEMORY, r"Need\.MEMORY"),
        (UNSEEDED, rules.SEED, r"task\.generator"),
        (HIDES_A_COUNTER, rules.REBUILT, ""),
        (ASSUMES_EVEN_TASKS, rules.UNEVEN, "tasks can differ in size"),
    ],
    ids=lambda value: "" if "\n" in value else value[:20],
)
def test_a_wrong_plugin_is_caught_and_taught(source, rule, context, tmp_path):
    (failure,) = [
        f for f in clbench.check(write(tmp_path / "wrong.py", HEADER + source)) if f.outcome == "failed"
    ]
    assert failure.rule == rule
    assert re.search(context, failure.advice)


def test_constants_logs_and_a_passing_memory_are_no_breach(tmp_path):
    assert {finding.outcome for finding in clbench.check(write(tmp_path / "honest.py", HEADER + HONEST))} == {
        "passed"
    }


def test_a_failed_check_exits_with_1(cli, tmp_path):
    write(tmp_path / "wrong.py", HEADER + OVERFILLS)
    done = cli("check wrong.py")
    assert (done.status, done.out.count("failed")) == (1, 1)


def test_a_real_run_records_the_batch_check_and_does_not_rank_a_failure(lab):
    source = (
        HEADER + "class Wrong(SlowLearner):\n def embed(self, x): return self.backbone(x - x.mean(dim=0))"
    )
    report = lab.run([write(lab.folder / "wrong.py", source), "ncm"])
    assert [result.checks.batch_independent for result in report.results] == [False, True]
    assert "wrong (unranked" in (report.page.parent / "benchmark-tiny.html").read_text()
