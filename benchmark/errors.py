"""Errors that are shown to users as a message, never as a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class InputError(Exception):
    """Something the user gave is wrong. The message names the cause and the fix."""


class MissingError(InputError):
    """A data set or checkpoint is not on this machine, and was not or could not be downloaded."""


class RunError(Exception):
    """One run cannot go on. It is marked as failed, and the other runs continue."""


class DivergedError(RunError):
    """Training gave numbers that are not finite. In a sweep, that only rules out one trial."""


def unknown_name(kind: str, name: str, known: Iterable[str], hint: str = "") -> InputError:
    """The error for a misspelt name: it offers the nearest valid ones, or all if none is near."""
    names = sorted(set(known))
    nearest = get_close_matches(name.lower(), names, n=3, cutoff=0.6)
    if nearest:
        advice = f"Did you mean {' or '.join(map(repr, nearest))}?"
    else:
        advice = f"Choose from: {', '.join(names)}." if 0 < len(names) <= 40 else ""
    return InputError(" ".join(part for part in (f"Unknown {kind} {name!r}.", advice, hint) if part))


def raise_together(problems: Iterable[str]) -> None:
    """Report all problems at once, so that users do not meet them one run at a time."""
    distinct = list(dict.fromkeys(problems))
    if len(distinct) == 1:
        raise InputError(distinct[0])
    if distinct:
        items = "\n".join("- " + problem.replace("\n", "\n  ") for problem in distinct)
        raise InputError(f"{len(distinct)} problems:\n{items}")


class Problems(list[str]):
    """Gathers bad input, so that all of it is reported at once."""

    @contextmanager
    def gathering(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.append(str(error))

    def raise_any(self) -> None:
        raise_together(self)
