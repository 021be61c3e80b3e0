"""A run takes as many threads as there are free cores, and keeps that number."""

from types import SimpleNamespace

import pytest
import torch

from clbench import cores
from clbench.learning.checkpoints import Checkpoints
from clbench.runner import device as hardware


@pytest.mark.parametrize(
    ("idle", "own", "free"), [(3, 1, 4), (2.8, 1, 4), (2, 1, 3), (0, 3.3, 3), (0, 0.5, 1), (2.4, 1, 3)]
)
def test_the_free_cores_are_those_that_were_idle_or_our_own(monkeypatch, idle, own, free):
    clock = SimpleNamespace(now=0.0)
    times = SimpleNamespace(
        monotonic=lambda: clock.now,
        process_time=lambda: own * clock.now,
        sleep=lambda seconds: setattr(clock, "now", clock.now + seconds),
    )
    monkeypatch.setattr(cores, "time", times)
    # The machine has four more cores, which this process may not use.
    monkeypatch.setattr(
        cores.psutil, "cpu_times", lambda **_: [SimpleNamespace(idle=idle * clock.now / 4)] * 8
    )
    monkeypatch.setattr(cores, "_allowed_cores", lambda: {0, 1, 2, 3})
    monkeypatch.setattr(cores, "usable_cores", lambda: 4)
    monkeypatch.setattr(cores, "_readings", [cores._Reading.now()])
    assert cores.free_cores() == free
    waited = clock.now
    assert (cores.free_cores(), clock.now) == (free, waited)


def test_a_resumed_run_keeps_the_threads_that_it_chose(lab, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(hardware, "usable_cores", lambda: 2)
    save = Checkpoints.save_task

    def killed(*given):
        save(*given)
        raise KeyboardInterrupt

    with hardware.with_threads(2):
        with monkeypatch.context() as patch:
            patch.setattr(hardware, "free_cores", lambda: 1)
            patch.setattr(Checkpoints, "save_task", killed)
            with pytest.raises(KeyboardInterrupt):
                lab.run("ncm")
        monkeypatch.setattr(hardware, "free_cores", lambda: 2)
        resumed, new = lab.run("ncm", seeds="1993,1996").results
        assert (resumed.environment.threads, new.environment.threads, torch.get_num_threads()) == (1, 2, 2)
