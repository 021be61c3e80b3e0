"""Tries clbench on a GPU in under ten minutes, offline, and writes a report to paste into an issue."""

import argparse
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import torch

from clbench.backbones.compute_mode import ComputeMode
from clbench.cores import usable_cores
from clbench.errors import InputError
from clbench.runner.device import choose_device, describe_environment, require_writable

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
REPORTED_LINES = 45

FULL_SIZE = (
    "--backbone vit_base_patch16_224.random --image-size 224 --batch-size 128 --per-class 256 --epochs 6"
)
SMALL = "--backbone tiny-vit --image-size 32 --batch-size 16 --per-class 8 --epochs 1"


@dataclass(frozen=True)
class Step:
    title: str
    seconds: int
    """Its time limit. They add up to less than ten minutes."""
    arguments: list[str | Path]


def steps_for(device: torch.device) -> list[Step]:
    on_gpu, speed = device.type == "cuda", [ROOT / "scripts" / "speed", "--device", str(device)]
    # Without CUDA those tests skip, so one of them runs on the stand-in device.
    tests = ["-m", "cuda", "-n", str(min(4, usable_cores()))] if on_gpu else ["-k", "stand-in-slca"]
    size = (FULL_SIZE if on_gpu else SMALL).split()
    return [
        Step(
            "Tests on the device",
            170,
            ["-m", "pytest", "-q", "--tb=line", "--show-capture=no", "-p", "no:cacheprovider", *tests],
        ),
        Step("Losses in bf16, compiled and eager", 130, [HERE / "losses.py", str(device)]),
        Step("A run that is killed and resumed", 70, [HERE / "resuming.py", str(device)]),
        Step(
            "SLCA beside the bare backbone", 140, [*speed, "run", "--skip-plain", "--compile", "off", *size]
        ),
        Step("The host's time for a batch", 60, [*speed, "host"]),
    ]


def carry_out(step: Step, patience: float) -> tuple[str, str]:
    """The outcome, and the end of what the step printed."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "CLBENCH_CACHE": folder, "COLUMNS": "120"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen(
            [sys.executable, *step.arguments], cwd=ROOT, env=environment, start_new_session=True, **pipes
        )
        try:
            process.communicate(timeout=step.seconds * patience)
            outcome = "FAILED" if process.returncode else "passed"
        except subprocess.TimeoutExpired:
            outcome = "TIMED OUT"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output, messages = process.communicate()
    text = output if outcome == "passed" else messages + output
    # The report is meant to be published.
    text = text.replace(str(ROOT), ".").replace(f"{Path.home()}/", "~/")
    return outcome, "\n".join(text.strip().splitlines()[-REPORTED_LINES:])


def machine(device: torch.device) -> list[str]:
    found = describe_environment(device, "", ComputeMode())
    lines = [f"Device: {found.hardware} ({device}), {usable_cores()} cores, {platform.system()}"]
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        lines.append(
            f"GPU: {card.total_memory / 2**30:.0f} GiB, compute capability {card.major}.{card.minor}, "
            f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
        )
    else:
        lines.append("This is the small trial run. It says nothing about CUDA.")
    versions = found.versions | {"torchvision": version("torchvision")}
    with suppress(OSError, subprocess.CalledProcessError):
        git = ["git", "-C", str(ROOT), "describe", "--always", "--dirty"]
        versions["commit"] = subprocess.check_output(git, text=True, stderr=subprocess.DEVNULL).strip()
    return [*lines, ", ".join(f"{name} {number}" for name, number in versions.items())]


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument(
        "--device",
        default="cuda",
        choices=["cuda", "cpu"],
        help="cpu runs every step small. CUDA_VISIBLE_DEVICES chooses among GPUs",
    )
    parser.add_argument("--report", type=Path, default=Path("gpu-check.md"), help="default: gpu-check.md")
    parser.add_argument(
        "--patience", type=float, default=1, help="multiplies the time limits, for a slow machine"
    )
    options = parser.parse_args()
    try:
        device = choose_device(options.device)
        require_writable(options.report.parent, "--report")
        if options.report.is_dir() or not options.patience > 0:
            raise InputError("--report takes the name of a file, and --patience a number above 0.")
    except InputError as error:
        parser.exit(2, f"Error: {error}\n")
    options.report.parent.mkdir(parents=True, exist_ok=True)
    sections, outcomes = ["## clbench gpu-check", "\n".join(f"- {line}" for line in machine(device))], []
    for step in steps_for(device):
        print(f"{step.title}: ", end="", file=sys.stderr, flush=True)
        start = time.monotonic()
        outcome, text = carry_out(step, options.patience)
        verdict = f"{outcome}, {time.monotonic() - start:.0f} s"
        print(verdict, file=sys.stderr)
        outcomes.append(outcome)
        sections += [f"### {step.title}: {verdict}", f"```text\n{text}\n```"]
        options.report.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    print(f"{outcomes.count('passed')} of {len(outcomes)} steps passed. The report is in {options.report}.")
    if "TIMED OUT" in outcomes:
        print("To give the steps more time, add --patience 3.")
    return int(set(outcomes) != {"passed"})


sys.exit(main())
