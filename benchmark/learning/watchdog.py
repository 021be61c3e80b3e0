"""Ends every process of a `torchrun` job soon after one has failed.

A process that waits for the others inside NCCL runs no signal handler, and torchrun on another node may not
hear of the failure at all. So a thread watches for it in the job's key-value store.
"""

import itertools
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread
from typing import NoReturn

from torch import distributed as dist

SECONDS_BETWEEN_LOOKS = 1.0
# Where all fail alike, each gets the time to say why.
GRACE_SECONDS = 5.0

_calls = itertools.count()


@contextmanager
def failing_together() -> Iterator[None]:
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    key = f"clbench/failed/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_calls)}"
    finished = Event()
    watcher = Thread(target=_watch, args=(store, key, finished), daemon=True)
    watcher.start()
    try:
        yield
    except Exception:
        with suppress(dist.DistError):
            store.set(key, os.environ["RANK"])
        raise
    finally:
        finished.set()
        watcher.join()


def _watch(store: dist.Store, key: str, finished: Event) -> None:
    try:
        while not store.check([key]):
            if finished.wait(SECONDS_BETWEEN_LOOKS):
                return
        cause = f"Process {store.get(key).decode()} has failed"
    except dist.DistError:
        cause = "The first node has gone"
    if not finished.wait(GRACE_SECONDS):
        logging.getLogger(__name__).error("%s, so this one stops. Saved work is kept.", cause)
        exit_at_once(1)


def exit_at_once(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)
