"""`--launcher slurm`: the plan as job arrays, through submitit."""

import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from typing import Any

from clbench.errors import InputError, RunError
from clbench.interrupts import Terminated
from clbench.leaderboard.site import publish
from clbench.progress import show_messages
from clbench.runner.execute import execute
from clbench.runner.job import Job
from clbench.runner.plan import plan_runs
from clbench.runner.request import RunRequest

SLURM_FOLDER = "slurm"
# Slurm's default MaxArraySize.
MAX_ARRAY = 1000
MAX_REQUEUES = 1000
DEFAULTS = {"job_name": "clbench", "time": 24 * 60, "signal_delay_s": 120}
DEFAULT_CPUS, DEFAULT_MEMORY_MB = 8, 32 * 1024
_ONE_PROCESS = ("nodes", "ntasks", "ntasks_per_node", "array", "dependency")
# In these, "true" and "false" are words like any other.
_FREE_TEXT = (
    *("account", "chdir", "clusters", "comment", "constraint", "job_name", "licenses", "mail_user"),
    *("partition", "qos", "reservation", "setup", "teardown", "wckey"),
)
_SHELL_LINES = ("setup", "teardown")
_NOT_FOR_USERS = {"command", "folder", "map_count", "additional_parameters"}
"""Arguments of submitit's script that it, or clbench, fills in."""


def require(request: RunRequest) -> None:
    request.require_portable("--launcher")
    options = _options(request)
    if request.dry_run:
        return
    if find_spec("submitit") is None:
        raise InputError(
            "--launcher slurm needs submitit: pip install submitit, or clbench's extra `cluster`."
        )
    if not all(map(shutil.which, ("sbatch", "srun", "sinfo"))):
        raise InputError("There is no sbatch here. Run this on the cluster's login node, or drop --launcher.")
    if taken := [key for key in _ONE_PROCESS if key in options]:
        raise InputError(
            f"Each run is one process, in arrays that clbench orders itself. Drop --slurm {taken[0]}."
        )
    if re.search(r"[\n\r]", str(request.out_folder.absolute())):
        raise InputError("Slurm cannot write to a path with a line break. Choose another --out.")


def submit(request: RunRequest, jobs: Sequence[Job]) -> list[str]:
    """Submit the runs that are not finished, and return Slurm's ids. An array waits for those it needs."""
    import submitit

    device = request.device
    counts = [asked.rpartition(":")[2] for asked in _gpu_requests(_resources(request))]
    if set(counts) - {"0", "none"} and (device or "auto").lower() == "auto":
        # Or a job whose GPU cannot be used would spend its days on the CPU.
        device = "cuda"
    executor = submitit.SlurmExecutor(
        request.out_folder.absolute() / SLURM_FOLDER, max_num_timeout=MAX_REQUEUES
    )
    submitted: list[str] = []
    earlier: list[str] = []
    for bundles in _levels([job for job in jobs if not job.finished()]):
        # Not afterok: one failed stage must not hold back the probes of the others.
        after = {"dependency": "afterany:" + ":".join(earlier)} if earlier else {}
        executor.update_parameters(**_parameters(request, after))
        earlier = []
        for start in range(0, len(bundles), MAX_ARRAY):
            tasks = [_Task(request.on(device), Path.cwd(), ids) for ids in bundles[start : start + MAX_ARRAY]]
            try:
                array = [task.job_id for task in executor.submit_array(tasks)]
            except submitit.core.utils.FailedJobError as error:
                before = f" These were submitted before: {', '.join(submitted)}." if submitted else ""
                raise InputError(
                    f"Slurm refused the jobs: {str(error).strip()}\nMend that with --slurm KEY=VALUE.{before}"
                ) from None
            submitted += array
            earlier.append(array[0].partition("_")[0])
    return submitted


def _parameters(request: RunRequest, after: Mapping[str, str]) -> dict[str, Any]:
    """What submitit does not know goes to sbatch as it is."""
    from submitit.slurm.slurm import _make_sbatch_string

    values = _resources(request)
    if cpus := values.get("cpus_per_task"):
        # Since Slurm 22.05, srun does not always take this over from sbatch.
        values["srun_args"] = [f"--cpus-per-task={cpus}", *values.get("srun_args", [])]
    known = signature(_make_sbatch_string).parameters.keys() - _NOT_FOR_USERS
    parameters: dict[str, Any] = {}
    # sbatch takes options such as gpus_per_task only with a count of tasks.
    others: dict[str, Any] = {"ntasks": 1, "requeue": True, **after}
    for key, value in values.items():
        if isinstance(value, str):
            # sbatch reads a backslash as an escape, even between quotes.
            value = value.replace("\\", "\\\\")
        if key in known:
            parameters[key] = value
        else:
            others.setdefault(key, value)
    return parameters | {"additional_parameters": others}


def _resources(request: RunRequest) -> dict[str, Any]:
    """The user's options, and a default for each resource that they do not ask for in any form."""
    values = DEFAULTS | _options(request)
    if not _gpu_requests(values) and request.device != "cpu":
        values["gpus_per_node"] = 1
    if not values.keys() & {"cpus_per_task", "cpus_per_gpu"}:
        values["cpus_per_task"] = DEFAULT_CPUS
    if not values.keys() & {"mem", "mem_per_cpu", "mem_per_gpu"} and _has_node_for_default_memory(values):
        values["mem"] = f"{DEFAULT_MEMORY_MB}M"
    return values


def _has_node_for_default_memory(values: Mapping[str, Any]) -> bool:
    """A cluster that does not schedule memory lists 1 MB a node, and refuses any request for more."""
    partition = ["--partition", str(values["partition"])] if "partition" in values else []
    listing = subprocess.run(
        ["sinfo", "--noheader", "--exact", "--format=%m", *partition], capture_output=True
    )
    return any(int(size) >= DEFAULT_MEMORY_MB for size in re.findall(rb"\d+", listing.stdout))


def _gpu_requests(values: Mapping[str, Any]) -> list[str]:
    """`gres` can also ask for things such as disk space."""
    generic = str(values.get("gres", "")).split(",")
    requests = [part for part in generic if part.startswith(("gpu", "shard", "mps", "none"))]
    return requests + [str(value) for key, value in values.items() if key.startswith("gpus")]


def _options(request: RunRequest) -> dict[str, Any]:
    """The user's options as submitit takes them. One that is false is left out."""
    options = {}
    for given, value in (request.slurm or {}).items():
        if not re.fullmatch(r"[A-Za-z][\w-]*", given):
            raise InputError(f"--slurm takes a long option of sbatch without its dashes, not {given!r}.")
        key = given.replace("-", "_")
        if value is None:
            continue
        typed = _typed(key, value)
        if typed is not False or key == "use_srun":  # submitit's only switch that is on by default
            options[key] = typed
    return options


def _typed(key: str, value: Any) -> Any:
    """Text stays text, unless submitit needs a list, a number, or True for an option without a value."""
    text = str(value)
    if key in _SHELL_LINES:
        return [value] if isinstance(value, str) else list(value)
    if key == "srun_args":
        return _words(value) if isinstance(value, str) else list(value)
    if re.search(r"[\n\r\0]", text):
        raise InputError(f"--slurm {key} must be one line of text, not {text!r}.")
    if key == "time":
        return _minutes(text)
    if key == "array_parallelism":
        if not text.isdecimal():
            raise InputError(f"--slurm {key} takes a whole number, not {text!r}.")
        return int(text)
    if key not in _FREE_TEXT and text.lower() in ("true", "false"):
        return text.lower() == "true"
    return text


def _words(arguments: str) -> list[str]:
    try:
        return shlex.split(arguments)
    except ValueError as error:
        raise InputError(f"Cannot read --slurm srun_args={arguments!r}: {error}.") from None


def _minutes(time: str) -> int:
    """From Slurm's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time)):
        raise InputError(f"--slurm time takes minutes, or a time such as 4:00:00 or 2-12, not {time!r}.")
    parts = list(map(int, match[2].split(":")))
    hours, minutes, seconds = [*([] if match[1] or len(parts) == 3 else [0]), *parts, 0, 0][:3]
    return math.ceil((int(match[1] or 0) * 24 + hours) * 60 + minutes + seconds / 60)


def _levels(jobs: Sequence[Job]) -> list[list[tuple[str, ...]]]:
    """The ids for each task of each array.

    A stage's seeds on one probe are short, and share a task. So do references that share their training.
    """
    depths: dict[str, int] = {}
    levels: dict[int, dict[object, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for job in jobs:
        depths[job.id] = depths.get(job.requires.id, -1) + 1 if job.requires else 0
        of_probe = job.identity.probe_of and (job.identity.probe_of, job.identity.benchmark)
        bundle = of_probe or job.shared_training or job.id
        levels[depths[job.id]][bundle][job.id] = None
    return [list(map(tuple, levels[depth].values())) for depth in sorted(levels)]


@dataclass(frozen=True)
class _Task:
    request: RunRequest
    folder: Path
    ids: tuple[str, ...]

    def __call__(self) -> None:
        os.chdir(self.folder)
        show_messages()
        plan = plan_runs(self.request)
        by_id = {job.id: job for job in map(plan.load, plan.specs)}
        if not by_id.keys() >= set(self.ids):
            raise RunError(
                "A method, the data or the weights changed after this was submitted. Submit it again."
            )
        jobs = [job for run_id in self.ids for job in _with_requirements(by_id[run_id])]
        # submitit's own handler requeues the job. It gets the signal once the position is saved.
        requeue = signal.getsignal(signal.SIGUSR2)
        try:
            results = execute(plan, jobs, (signal.SIGTERM, signal.SIGUSR2))
        except Terminated as stop:
            if stop.number == signal.SIGUSR2 and callable(requeue):
                requeue(stop.number, None)
            sys.exit(128 + stop.number)
        publish(self.request.out_folder)
        if failed := [result.error for result in results if result.error]:
            raise RunError(failed[0])

    def checkpoint(self) -> Any:
        """submitit requeues after a time-out only what has this."""
        import submitit

        return submitit.helpers.DelayedSubmission(self)


def _with_requirements(job: Job) -> list[Job]:
    return [*(_with_requirements(job.requires) if job.requires else []), job]
