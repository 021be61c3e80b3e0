"""A run that is killed in its second task must end with the weights of one that was not."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import workload

from clbench.learning.checkpoints import task_checkpoint
from clbench.learning.state import digest, load_tree

KILL_AT_STEP, SNAPSHOT_STEPS = 27, 5


def final_weights(device: str, out: Path) -> tuple[str, int]:
    """Their digest, and the steps that this process took."""
    options = {"deterministic": True, "snapshot_steps": SNAPSHOT_STEPS, "keep_checkpoints": True}
    (folder,) = workload.run(device, out, **options).folders
    return digest(load_tree(task_checkpoint(folder / "checkpoints", 1))["method"]), len(workload.losses)


def main(device: str, folder: Path) -> int:
    command = [sys.executable, __file__, device, folder / "killed"]
    killed = subprocess.run(command, env=os.environ | {"KILL_AT_STEP": str(KILL_AT_STEP)})
    if killed.returncode != -signal.SIGKILL:
        sys.exit(f"The run was to be killed, and ended with status {killed.returncode}.")
    (resumed, left), (unbroken, steps) = (
        final_weights(device, folder / name) for name in ("killed", "unbroken")
    )
    print(f"Killed after step {KILL_AT_STEP} of {steps}, and resumed from step {steps - left}.")
    print(f"The final weights {'equal' if resumed == unbroken else 'DIFFER from'} those of an unbroken run.")
    return int(resumed != unbroken or KILL_AT_STEP - (steps - left) >= SNAPSHOT_STEPS)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        final_weights(sys.argv[1], Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            sys.exit(main(sys.argv[1], Path(temporary)))
