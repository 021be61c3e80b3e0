"""The machine a run is on: its device, its memory, and what a rerun would need to know."""

import logging
import os
import platform
import re
import sys
import tempfile
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import torch

from clbench.backbones.compute_mode import ComputeMode
from clbench.errors import InputError
from clbench.learning import distributed
from clbench.results.schema import Environment

_LIBRARIES = ("clbench", "torch", "timm", "numpy", "pillow")
_GPUS_FROM_SLURM = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS")

log = logging.getLogger(__name__)


def choose_device(name: str | None) -> torch.device:
    """The device asked for, or else CUDA, then MPS, then the CPU."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    present = (
        [f"cuda:{index}" for index in range(gpus)] + ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    )
    wanted = (name or "auto").lower()
    if distributed.under_torchrun():
        if wanted not in ("auto", "cuda", "cpu"):
            raise InputError(
                "Under torchrun each process takes its own GPU. Give --device cuda or cpu, or omit it."
            )
        wanted = (
            f"cuda:{distributed.local_rank()}" if wanted == "cuda" or (gpus and wanted == "auto") else "cpu"
        )
    wanted = f"cuda:{wanted}" if wanted.isdecimal() else wanted
    wanted = {"auto": present[0], "cuda": "cuda:0", "mps:0": "mps"}.get(wanted, wanted)
    if wanted not in present:
        cause = f" {_why_no_cuda()}" if wanted.startswith("cuda") and not gpus else ""
        raise InputError(
            f"There is no device {name!r} here.{cause} Give --device one of: {', '.join(present)}."
        )
    if wanted == "cpu" and (name or "auto").lower() == "auto" and any(map(os.environ.get, _GPUS_FROM_SLURM)):
        log.warning("Slurm gave this job a GPU, but the runs go to the CPU. %s", _why_no_cuda())
    return torch.device(wanted)


def _why_no_cuda() -> str:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA: install a build that has it."
    return (
        f"torch finds no GPU: check that nvidia-smi shows one, with a driver for CUDA {torch.version.cuda}."
    )


def require_writable(folder: Path, option: str = "--out") -> None:
    """Try the nearest folder that exists, so that a refused command leaves nothing behind."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        with tempfile.TemporaryFile(dir=nearest):
            pass
    except OSError as error:
        cause = f"{nearest} is not a folder" if not nearest.is_dir() else error.strerror
        raise InputError(f"Cannot write to {folder}: {cause}. Give {option} another folder.") from None


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def describe_environment(device: torch.device, command: str, compute_mode: ComputeMode) -> Environment:
    return Environment(
        command=command,
        finished_at=now(),
        device=device.type,
        hardware=torch.cuda.get_device_name(device) if device.type == "cuda" else _processor(),
        threads=torch.get_num_threads(),
        processes=distributed.size(),
        precision=compute_mode.name,
        compiled=compute_mode.has_compiled,
        versions={"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES},
    )


def _processor() -> str:
    with suppress(OSError):
        if match := re.search(r"model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.processor() or platform.machine()


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.reset_peak_memory_stats(device)
    else:
        # Only Linux can restart the process's high-water mark.
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def peak_memory(device: torch.device) -> int:
    """Allocated bytes on CUDA; elsewhere the resident size of the process, or 0 where that is unknown."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with suppress(OSError):
        if match := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(match[1]) * 1024
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
