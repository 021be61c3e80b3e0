"""The leaderboard page."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from clbench.leaderboard.pages import write_page
from clbench.leaderboard.plots import lines_over_tasks
from clbench.leaderboard.tables import ranking_notes, ranking_table
from clbench.results.ranking import Ranking, rank
from clbench.results.schema import Result


def write_site(results: Sequence[Result], folder: Path) -> Path:
    sections = [_section(ranking) for ranking in rank(results)]
    failed = [result for result in results if result.status == "failed"]
    return write_page(folder / "index.html", "leaderboard.html", sections=sections, failed=failed)


def _section(ranking: Ranking) -> dict[str, Any]:
    curves = {entry.label: entry.curve for entry in ranking.entries}
    reference = {f"{entry.label} (reference)": entry.curve for entry in [ranking.reference] if entry}
    return {
        "ranking": ranking,
        "table": ranking_table(ranking),
        "notes": ranking_notes(ranking),
        "plot": lines_over_tasks(curves, "Accuracy on the seen classes (%)", dashed=reference),
    }
