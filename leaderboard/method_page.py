"""A method's page: its card, and each of its rows with the command that gives it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from clbench.leaderboard import plots
from clbench.leaderboard.cells import as_relative, cost_cell
from clbench.leaderboard.commands import row_command
from clbench.leaderboard.measures import scaled
from clbench.leaderboard.run_page import run_link
from clbench.leaderboard.table import GAP, Cell, Table
from clbench.plugins.registry import built_in_folder
from clbench.protocol.benchmark import Benchmark
from clbench.results.ranking import Entry, describe_settings, settings_in_use
from clbench.results.rounding import rounded
from clbench.results.schema import Result, TuningLog
from clbench.results.tuning import TUNING_FOLDER, logs_behind, logs_in
from clbench.toml_files import read_toml


@dataclass(frozen=True)
class Card:
    title: str
    how: str = ""
    stores: str = ""
    cite: str = ""
    """The paper's authors and title."""
    year: int | None = None
    paper: str = ""
    code: str = ""
    published: str = ""
    agreement: str = ""
    departures: str = ""
    """Where clbench knowingly does something else than the authors."""


@cache
def built_in_cards() -> dict[str, Card]:
    tables = read_toml(Path(__file__).parent / "papers" / "methods.toml")
    return {name: Card(**table) for name, table in tables.items()}


def card_of(method: str, entries: Sequence[Any]) -> Card:
    """`entries` holds the metadata of those with runs of it. A plug-in's card is its oldest entry's."""
    base, *add_ons = method.split("+")
    if base in built_in_cards():
        card = built_in_cards()[base]
    elif entries:
        given = entries[0]
        card = Card(
            given.title or base,
            given.description,
            given.stores,
            ", ".join(given.authors),
            given.year,
            given.paper,
            given.code,
            given.published,
            given.agreement,
        )
    else:
        card = Card(
            base, "A plug-in. Its card is filled in when it is submitted: see `clbench submit --help`."
        )
    for added in (built_in_cards()[f"+{name}"] for name in add_ons if f"+{name}" in built_in_cards()):
        card = Card(
            f"{card.title} with {added.title}",
            f"{card.how} {added.how}",
            f"{card.stores} {added.stores}",
            card.cite,
            card.year,
            card.paper,
            card.code,
        )
    return card


def row_section(entry: Entry, name: str, registered: Mapping[str, Benchmark]) -> dict[str, Any]:
    run = entry.runs[0]
    return {
        "entry": entry,
        "run": run,
        "overrides": describe_settings(run.overrides),
        "relative": entry.relative is not None and as_relative(entry.relative),
        "stored_images": cost_cell(entry, "memory_images").text,
        "table": Table.of(name, map(_seed_row, entry.runs), ["Chosen", "Hardware", "Run"]),
        "matrix": plots.accuracy_matrix(entry.matrix, run.domains) if len(run.accuracy) > 1 else None,
        "command": row_command(entry.runs, registered, has_reference=entry.scratch is not None),
        "settings": settings_in_use(run.config),
        "searches": [_search(log, f"{name}-search-{number}") for number, log in enumerate(_searches(run), 1)],
    }


@cache
def _built_in_searches() -> list[TuningLog]:
    return logs_in(built_in_folder() / TUNING_FOLDER)


def _searches(run: Result) -> list[TuningLog]:
    """A run that is older than the search which confirmed its settings does not carry that."""
    later = logs_behind(run.method, run.config, _built_in_searches())
    return [*run.tuning, *(log for log in later if log not in run.tuning)]


def _seed_row(run: Result) -> dict[str, str | Cell]:
    where = run.environment
    chosen = {"Chosen": describe_settings(run.sweep.chosen) if run.sweep else ""}
    return {
        "Seed": str(run.seed),
        "Accuracy": rounded(run.score),
        **(chosen if any(isinstance(value, list) for value in run.config.values()) else {}),
        "Seconds": f"{run.cost.seconds:.0f}",
        "Peak memory": Cell(scaled(peak, "B") if (peak := run.cost.peak_memory_bytes) else GAP, peak),
        "Hardware": f"{where.hardware}, {where.precision}",
        "Run": Cell(run.id, page=run_link(run)),
    }


def _search(log: TuningLog, name: str) -> dict[str, Any]:
    rows = [
        {
            "Trial": describe_settings(trial.settings),
            "Validation": "failed" if trial.score is None else rounded(trial.score),
        }
        for trial in log.trials
    ]
    return {"log": log, "fixed": describe_settings(log.fixed), "table": Table.of(name, rows, ["Trial"])}
