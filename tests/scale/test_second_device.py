"""Every method trains, saves, resumes and predicts on a device that refuses CPU tensors."""

from contextlib import suppress

import pytest

from clbench.learning.checkpoints import Checkpoints
from support import pins
from support.runs import Lab, write
from support.stand_in_device import DEVICE, StandInDevice

SAVES_BETWEEN_KILLS = 3
STOPPED_OFTEN = ("scratch", "derpp+align", "sd-lora", "task-incremental-sweep", "retrain")


@pytest.fixture(
    params=["stand-in", pytest.param("cuda", marks=pytest.mark.cuda)],
)
def on_device(request, monkeypatch):
    """The options that put a run there."""
    if request.param == "cuda":
        yield {"device": "cuda", "precision": "fp32"}
        return
    monkeypatch.setattr("clbench.runner.plan.choose_device", lambda _: DEVICE)
    with StandInDevice():
        yield {}


@pytest.fixture
def kills(monkeypatch, case):
    """Stops a command once, in its second task. A few cases are stopped again and again."""
    save, saved = Checkpoints._save, []

    def save_and_stop(self, path, content):
        save(self, path, content)
        saved.append(path)
        is_later = sum(each.name.startswith("after-task") for each in saved[:-1]) == 1
        is_due = (
            (len(saved) - 1) % SAVES_BETWEEN_KILLS == 0 if case in STOPPED_OFTEN else is_later and not stops
        )
        if is_due:
            stops.append(path)
            raise KeyboardInterrupt

    stops = []
    monkeypatch.setattr(Checkpoints, "_save", save_and_stop)
    return saved


@pytest.mark.parametrize("case", [case for case in pins.CASES if "@" not in case])
def test_a_run_that_is_stopped_ends_as_on_the_cpu(lab, on_device, kills, case):
    options, report = pins.options_of(case, lab) | on_device, None
    while report is None:
        with suppress(KeyboardInterrupt):
            report = lab.run(**options, snapshot_steps=3, keep_checkpoints=True)
    assert [result.error for result in report.failed] == []
    assert kills
    assert {result.environment.device for result in report.results} <= {"cuda", DEVICE.type}
    assert all(result.checks.batch_independent for result in report.results)
    pins.assert_same_ending(pins.ending(report), pins.pinned(case), case)


@pytest.mark.parametrize(
    "mistake",
    [
        "logits + torch.zeros(logits.shape[1])",
        "logits * self.scales[: logits.shape[1]]",
        "logits + self.scales[batch.labels].sum()",
        "logits + logits.detach().numpy().sum()",
        "logits + torch.rand(1, generator=torch.Generator(), device=logits.device)",
    ],
)
def test_a_planted_cpu_tensor_fails_there_and_not_on_the_cpu(tmp_path, monkeypatch, mistake):
    source = f"""
        import torch
        from clbench.methods.slow_learner import SlowLearner

        class Planted(SlowLearner):
            scales = torch.ones(6)

            def loss(self, batch):
                logits = self(batch.images)
                return torch.nn.functional.cross_entropy({mistake}, batch.labels)
    """
    plugin = write(tmp_path / "planted.py", source)
    assert not Lab(tmp_path / "cpu").run(plugin).failed
    monkeypatch.setattr("clbench.runner.plan.choose_device", lambda _: DEVICE)
    with StandInDevice():
        (failed,) = Lab(tmp_path / "device").run(plugin).failed
    assert "device" in failed.error.partition("\n")[0]
    assert mistake in failed.error
