"""The leaderboard of a folder of runs, as each command leaves it."""

import logging
from pathlib import Path

from clbench.leaderboard.site import write_site
from clbench.results.schema import Result
from clbench.results.store import find_results

log = logging.getLogger(__name__)


def publish(out: Path) -> tuple[list[Result], Path]:
    """All results below `out`, and the page that shows them."""
    stored, unreadable = find_results([out])
    for problem in unreadable:
        log.warning("Left off the leaderboard: %s", problem)
    return stored, write_site(stored, out / "site")
