"""An entry's own page: who made it, and the files of its runs."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from clbench.leaderboard.table import Cell, Table, page_of, slug
from clbench.results import origin
from clbench.results.ranking import label_of
from clbench.results.rounding import rounded
from clbench.results.schema import Result
from clbench.results.store import PREDICTIONS_FILE, RESULT_FILE

_FILES = (RESULT_FILE, PREDICTIONS_FILE)


def files_of(run: Result) -> dict[str, str]:
    """Each file's name, and its place in the site. A local run's stay in its folder."""
    return {name: f"files/{run.id}-{name}" for name in _FILES if run.origin.entry and run.origin.folder}


def _plugin_of(runs: Iterable[Result]) -> dict[str, Path]:
    """By its place in the site. As text, so that a browser shows it."""
    found = {run.origin.entry: run.origin.folder for run in runs if run.origin.entry and run.origin.folder}
    # A run lies at results/BENCHMARK/METHOD/RUN.
    files = {name: folder.parents[3] / origin.PLUGIN_FILE for name, folder in found.items()}
    return {f"files/{slug(name)}-{path.name}.txt": path for name, path in files.items() if path.is_file()}


def published_files(results: Sequence[Result]) -> dict[str, Path]:
    return _plugin_of(results) | {
        place: run.origin.folder / name
        for run in results
        if run.origin.folder
        for name, place in files_of(run).items()
    }


def entry_page(
    name: str, metadata: Any, runs: Sequence[Result], link: Callable[[Result], str]
) -> dict[str, Any]:
    """`link` gives a run's page, if it has one."""
    rows = [
        {
            "Method": Cell(label_of(run), page=page_of("method", run.method)),
            "Benchmark": Cell(run.benchmark, page=page_of("benchmark", run.benchmark)),
            "Seed": Cell(str(run.seed)),
            "Accuracy": Cell(rounded(run.score)),
            "Date": Cell(run.environment.finished_at[:10]),
            "Run": Cell(run.id, page=link(run)),
            "Result": Cell(RESULT_FILE, page=files_of(run).get(RESULT_FILE, "")),
            "Predictions": Cell(PREDICTIONS_FILE, page=files_of(run).get(PREDICTIONS_FILE, "")),
        }
        for run in sorted(runs, key=lambda run: (run.benchmark, run.method, run.seed))
    ]
    table = Table.of(f"entry-{name}", rows, ["Method", "Benchmark", "Run", "Result", "Predictions"])
    trust, plugin = runs[0].origin.trust if runs else "", next(iter(_plugin_of(runs)), "")
    return {"name": name, "metadata": metadata, "trust": trust, "table": table, "plugin": plugin}
