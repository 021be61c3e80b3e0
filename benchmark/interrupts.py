"""Ends a command promptly on a signal, but lets a training step finish and be saved first."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


class Terminated(BaseException):
    """Like KeyboardInterrupt, it must pass a method's `except Exception`."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


@dataclass
class _State:
    deferring: bool = False
    received: int = 0


_state = _State()


def received() -> int:
    """The number of the signal that is waiting to be obeyed, or 0."""
    return _state.received


@contextmanager
def terminating_on(*numbers: int) -> Iterator[None]:
    def handle(number: int, _: object) -> None:
        first, _state.received = not _state.received, _state.received or number
        if first and not _state.deferring:
            raise Terminated(number)

    in_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handle) for number in numbers if in_main}
    try:
        yield
    finally:
        _state.received = 0
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextmanager
def deferred() -> Iterator[None]:
    """The code within watches `received()` itself."""
    _state.deferring = True
    try:
        yield
    finally:
        _state.deferring = False
    if _state.received:
        raise Terminated(_state.received)
