"""Every file, row and column that a user gives is either used, or named here with the reason."""

import logging
from collections import defaultdict

from clbench.data.classes import some_of

HIDDEN = "hidden files and folders, and those of the operating system"

_log = logging.getLogger(__name__)


class LeftOut(defaultdict[str, list[str]]):
    """The names of what is not used, under a description of their kind."""

    def __init__(self) -> None:
        super().__init__(list)

    def report(self) -> None:
        for kind, names in self.items():
            if names:
                level = logging.INFO if kind == HIDDEN else logging.WARNING
                _log.log(level, "Left out %s (%s): %s.", kind, f"{len(names):,}", some_of(names))
