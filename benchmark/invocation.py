"""The command that a result records."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

_typed: ContextVar[str | None] = ContextVar("typed", default=None)


@contextmanager
def typed_as(arguments: Sequence[str]) -> Iterator[None]:
    token = _typed.set(shlex.join(["clbench", *arguments]))
    try:
        yield
    finally:
        _typed.reset(token)


def command(function: str, arguments: Mapping[str, Any]) -> str:
    """The command line if there was one, or else the Python call."""
    given = {key: _plain(value) for key, value in arguments.items()}
    call = ", ".join(f"{key}={value!r}" for key, value in given.items() if value is not None)
    return _typed.get() or f"clbench.{function}({call})"


def _plain(value: Any) -> Any:
    """A class or a benchmark is given by its name."""
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, Path):
        return str(value)
    return value.__name__ if isinstance(value, type) else getattr(value, "name", value)
