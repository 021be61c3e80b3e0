"""A real one-node Slurm, which .ci/with-slurm starts."""

import os
import pickle
import re
import subprocess
import time

import pytest

import clbench
from clbench.files import file_digest
from clbench.runner.slurm import _typed
from support.runs import write

needs_slurm = pytest.mark.skipif(
    not os.environ.get("CLBENCH_TEST_SLURM"), reason="needs the Slurm of .ci/with-slurm"
)
OPTIONS = {"overrides": {"probes": []}, "snapshot_seconds": 999}
PAUSING = """
    import os
    import time
    from pathlib import Path

    from clbench import interrupts
    from clbench.methods.strategies import WarmStart

    class Pausing(WarmStart):
        def loss(self, batch):
            if "SLURM_JOB_ID" in os.environ and "SLURM_RESTART_COUNT" not in os.environ and batch.step == 3:
                Path(f"paused-{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}").touch()
                while not interrupts.received():
                    time.sleep(0.05)
            return super().loss(batch)
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


def wait_for(condition, lab):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline, [path.read_text() for path in (lab.out / "slurm").glob("*.err")]
        time.sleep(0.3)


@needs_slurm
def test_an_array_finishes_after_a_requeue_and_a_time_out_as_an_unbroken_run_would(lab, monkeypatch):
    monkeypatch.chdir(lab.folder)
    method = write(lab.for_pretraining().folder / "pausing.py", PAUSING)
    submitted = lab.run(
        method, launcher="slurm", slurm={"cpus_per_task": 1, "time": "0:30:00"}, **OPTIONS
    ).submitted
    _, preempted, timed_out = submitted
    wait_for(lambda: len(list(lab.folder.glob("paused-*"))) == 2, lab)
    assert [cell.state for cell in clbench.status(lab.out)] == ["done", "running", "running"]
    slurm("scontrol", "requeue", preempted)
    slurm("scancel", "--signal=USR2", timed_out)

    def queue_is_empty():
        # Slurm would hold a requeued job for two minutes.
        for job in slurm("squeue", "-h", "-r", "-t", "pending", "-o", "%i").split():
            slurm("scontrol", "update", f"job={job}", "starttime=now")
        return not slurm("squeue", "-h")

    wait_for(queue_is_empty, lab)
    assert [cell.state for cell in clbench.status(lab.out)] == ["done"] * 3
    assert (lab.out / "site" / "index.html").exists()
    ours, unbroken = (
        lab.run(method, launcher="slurm", **OPTIONS),
        lab.run(method, out=lab.folder / "alone", **OPTIONS),
    )
    digests = (
        [file_digest(folder / "backbone.safetensors") for folder in run.folders] for run in (ours, unbroken)
    )
    assert next(digests) == next(digests)
    assert [(folder / "log.jsonl").read_text().count('"start"') for folder in ours.folders] == [1, 2, 2]
    assert [result.cost.repeated_steps for result in ours.results] == [0] * 3


@needs_slurm
def test_slurms_refusal_is_passed_on(lab):
    with pytest.raises(clbench.InputError, match=r"(?s)invalid partition.*--slurm KEY=VALUE"):
        lab.run("ncm", launcher="slurm", slurm={"partition": "none"})


@needs_slurm
def test_slurm_reads_the_text_that_was_given(lab):
    texts = {"comment": r"""it's "a\b" #1""", "job_name": "true", "account": "0123"}
    (job,) = lab.run("ncm", launcher="slurm", slurm=texts | {"cpus_per_task": 1, "hold": "true"}).submitted
    read = slurm("squeue", "-h", "-j", job, "-o", "%k|%j|%a")
    slurm("scancel", job)
    assert read.strip().split("|") == list(texts.values())


def test_without_slurm_the_launcher_says_where_to_run(lab, monkeypatch):
    pytest.importorskip("submitit")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(clbench.InputError, match="login node"):
        lab.run("ncm", launcher="slurm")


@pytest.mark.parametrize(
    ("time", "minutes"), [(90, 90), ("5:30", 6), ("4:00:00", 240), ("2-12", 3600), ("1-0:05", 1445)]
)
def test_times_reach_submitit_as_minutes(time, minutes):
    assert _typed("time", time) == minutes


@pytest.fixture
def submitted(lab, monkeypatch):
    """The batch script and the device of a run, on a cluster whose nodes have this much memory."""
    pytest.importorskip("submitit")
    monkeypatch.setenv("PATH", f"{lab.folder}{os.pathsep}{os.environ['PATH']}")

    def submitted(options, node_memory="1000 64000", device=None):
        programs = {"sinfo": f"echo {node_memory}", "sbatch": "echo Submitted batch job 7", "srun": ""}
        for name, line in programs.items():
            write(lab.folder / name, f"#!/bin/sh\n{line}\n").chmod(0o755)
        lab.run("ncm", launcher="slurm", slurm=options, device=device)
        (script,), (task,) = (list((lab.out / "slurm").glob(f"7_*{end}")) for end in (".sh", ".pkl"))
        return script.read_text(), pickle.loads(task.read_bytes()).function.request.device

    return submitted


@pytest.mark.parametrize(
    ("options", "given", "device"),
    [
        ({}, None, "cuda"),
        ({"gres": "gpu:h100:1"}, "auto", "cuda"),
        ({"gres": "tmp:10G"}, None, "cuda"),
        ({"gpus_per_node": "0"}, None, None),
        ({}, "cpu", "cpu"),
    ],
)
def test_a_job_that_asks_for_a_gpu_must_run_on_one(submitted, options, given, device):
    script, chosen = submitted(options, device=given)
    assert chosen == device
    assert bool(re.search(r"--gpus-per-node=1|--gres=gpu", script)) == (device == "cuda")


@pytest.mark.parametrize(
    ("options", "node_memory", "cores", "memory"),
    [
        ({}, "1000 64000+", ["8", "8"], ["--mem=32768M"]),
        ({"cpus_per_task": "3", "mem_per_cpu": "2G"}, "64000", ["3", "3"], ["--mem-per-cpu=2G"]),
        ({"cpus_per_gpu": "4", "gpus_per_task": "1"}, "1", [], []),
    ],
)
def test_cores_reach_srun_and_memory_is_asked_for(submitted, options, node_memory, cores, memory):
    script, _ = submitted(options, node_memory)
    assert re.findall(r"--cpus-per-task=(\d+)", script) == cores
    assert re.findall(r"--mem\S+", script) == memory


def test_gpus_for_each_task_come_with_a_count_of_tasks(submitted):
    script, _ = submitted({"gpus_per_task": "1"})
    assert re.findall(r"--(?:gpus|ntasks)\S+", script) == ["--gpus-per-task=1", "--ntasks=1"]


@pytest.mark.parametrize(
    ("key", "value", "lines"),
    [
        ("account", "0123", ["#SBATCH --account=0123"]),
        ("reservation", "007", ["#SBATCH --reservation=007"]),
        ("job-name", "True", ["#SBATCH --job-name=True"]),
        ("comment", r"a\b", [r"#SBATCH --comment='a\\b'"]),
        ("exclusive", "true", ["#SBATCH --exclusive"]),
        ("exclusive", "false", []),
        ("setup", "echo setup\necho setup again", ["# setup", "echo setup", "echo setup again"]),
    ],
)
def test_text_reaches_the_script_as_text(submitted, key, value, lines):
    script, _ = submitted({key: value})
    assert [line for line in script.splitlines() if re.search(rf"(--| ){key}\b", line)] == lines


@pytest.mark.parametrize(
    "options",
    [
        {"comment": "one\ntwo"},
        {"comment=one\ntwo": "three"},
        {"array_parallelism": "many"},
        {"srun_args": "--comment='open"},
        {"ntasks-per-node": 2},
    ],
)
def test_what_a_script_cannot_hold_is_refused(submitted, options):
    with pytest.raises(clbench.InputError, match="--slurm"):
        submitted(options)
