"""The leaderboard of a folder of runs, as each command leaves it."""

import logging
from pathlib import Path

from clbench.entries.collect import collect
from clbench.leaderboard.site import write_site
from clbench.results.schema import Result

log = logging.getLogger(__name__)


def publish(out: Path) -> tuple[list[Result], Path]:
    """All results below `out` with their shipped references, and the page that shows them."""
    found = collect([out])
    for problem in found.problems:
        log.warning("Left off the leaderboard: %s", problem)
    return found.results, write_site(
        found.results, out / "site", found.metadata, found.notices, complete=False
    )
