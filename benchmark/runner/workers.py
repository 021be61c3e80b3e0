"""`--devices`: one process for each device. They divide the runs between them through the runs' locks."""

import logging
import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from threading import Thread

from clbench.cores import usable_cores
from clbench.errors import InputError, RunError
from clbench.interrupts import Terminated, terminating_on
from clbench.progress import show_messages
from clbench.runner.execute import execute
from clbench.runner.plan import plan_runs
from clbench.runner.request import RunRequest

log = logging.getLogger(__name__)


def run_on_devices(request: RunRequest) -> None:
    devices = request.workers
    environment = {"OMP_NUM_THREADS": str(max(1, usable_cores() // len(devices))), **os.environ}
    workers: list[subprocess.Popen[bytes]] = []
    relays = []
    try:
        with terminating_on(signal.SIGTERM):
            for device in devices:
                # -P keeps the user's own folders, such as datasets/, from shadowing a library.
                command = [sys.executable, "-P", "-m", __name__]
                worker = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, env=environment
                )
                workers.append(worker)
                relays.append(Thread(target=_serve, args=(worker, request, device), daemon=True))
                relays[-1].start()
            for worker in workers:
                worker.wait()
    finally:
        # They save before they exit.
        for worker in workers:
            worker.terminate()
        for relay in relays:
            relay.join()
    if ended := [
        f"{device} with status {worker.wait()}"
        for device, worker in zip(devices, workers, strict=True)
        if worker.wait()
    ]:
        log.warning("A process ended early: %s.", ", ".join(ended))


def _serve(worker: subprocess.Popen[bytes], request: RunRequest, device: str) -> None:
    assert worker.stdin is not None
    assert worker.stderr is not None
    with suppress(BrokenPipeError), worker.stdin:
        pickle.dump(request.on(device), worker.stdin)
    with worker.stderr:
        for line in worker.stderr:
            log.info("%s | %s", device, line.decode(errors="replace").rstrip())


def _work() -> int:
    # Ctrl-C reaches the whole process group. The parent turns it into a request to save and stop.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    request: RunRequest = pickle.load(sys.stdin.buffer)
    show_messages()
    try:
        plan = plan_runs(request)
        execute(plan, list(map(plan.load, plan.specs)))
    except Terminated as stop:
        return 128 + stop.number
    except (InputError, RunError, OSError) as error:
        logging.getLogger("clbench").error("%s", error)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_work())
