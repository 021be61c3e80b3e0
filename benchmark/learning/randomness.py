"""Positional randomness: every draw is a function of where it happens, never of what came before."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

Position = tuple[int | str, ...]


def seed_at(*position: int | str) -> int:
    return int.from_bytes(hashlib.sha256("/".join(map(str, position)).encode()).digest()[:7], "big")


def random_at(*position: int | str) -> np.random.Generator:
    return np.random.default_rng(seed_at(*position))


def seed_globals(*position: int | str) -> None:
    """Make dropout, weight initialisation and a method's own draws positional too."""
    seed = seed_at(*position)
    torch.default_generator.manual_seed(seed)
    # torch.manual_seed would queue one call per step for a GPU that is never started.
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    elif torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def globals_restored() -> Iterator[None]:
    """Leave the calling program's generators as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=devices):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
