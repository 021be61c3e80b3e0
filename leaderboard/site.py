"""The leaderboard page."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from clbench.leaderboard.pages import write_page
from clbench.leaderboard.plots import lines_over_tasks
from clbench.leaderboard.probe_sections import pretraining_section, suite_section
from clbench.leaderboard.probe_tables import TEXT_COLUMNS
from clbench.leaderboard.tables import ranking_notes, ranking_table
from clbench.results.pretraining import compare_strategies
from clbench.results.probes import summarise_probe_suites
from clbench.results.ranking import Ranking, rank
from clbench.results.schema import Result


def write_site(results: Sequence[Result], folder: Path) -> Path:
    comparisons = list(map(pretraining_section, compare_strategies(results)))
    sections = [
        _section(ranking) for ranking in rank(results) if not (comparisons and _only_a_denominator(ranking))
    ]
    failed = [result for result in results if result.status == "failed"]
    return write_page(
        folder / "index.html",
        "leaderboard.html",
        sections=sections,
        comparisons=comparisons,
        summaries=list(map(suite_section, summarise_probe_suites(results))),
        text_columns=TEXT_COLUMNS,
        failed=failed,
    )


def _only_a_denominator(ranking: Ranking) -> bool:
    """The references of pretraining's probes are shown with those."""
    return ranking.example.kind == "probe" and not ranking.entries


def _section(ranking: Ranking) -> dict[str, Any]:
    curves = {entry.label: entry.curve for entry in ranking.entries}
    reference = {f"{entry.label} (reference)": entry.curve for entry in [ranking.reference] if entry}
    y_title = "Accuracy on the seen " + (
        "tasks (%)" if ranking.example.scenario == "task-incremental" else "classes (%)"
    )
    return {
        "ranking": ranking,
        "table": ranking_table(ranking),
        "notes": ranking_notes(ranking),
        "plot": None
        if ranking.example.kind == "probe"
        else lines_over_tasks(curves, y_title, dashed=reference),
    }
