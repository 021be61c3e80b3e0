"""`clbench.table` and `clbench.figure`: results as a paper shows them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from clbench.api.leaderboard import Export, Folders, results_in
from clbench.errors import InputError, unknown_name
from clbench.files import atomic_path
from clbench.leaderboard.export import FORMATS
from clbench.leaderboard.measures import COSTS, measures, named
from clbench.leaderboard.paper import paper_table
from clbench.names import listed
from clbench.protocol.registry import suites
from clbench.results.ranking import Ranking, rank
from clbench.results.schema import Result

Names = str | Sequence[str] | None

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Drawing:
    path: Path
    problems: list[str]
    """Results that were left out, each with its cause."""


def table(
    folders: Folders = None,
    *,
    suite: Names = None,
    benchmark: Names = None,
    backbone: Names = None,
    method: Names = None,
    columns: Names = None,
    format: str = "latex",
) -> Export:
    """Mean ± standard deviation over seeds, the best in bold, and a caption. The names narrow the rows."""
    if format not in FORMATS:
        raise unknown_name("format", format, FORMATS)
    keys = [named(name, measures(), "column") for name in listed(columns)]
    rankings, problems = _chosen(folders, suite, benchmark, backbone, method)
    return Export(FORMATS[format].render(paper_table(rankings, keys)), problems)


def figure(
    folders: Folders = None,
    *,
    out: str | Path,
    kind: str = "curves",
    cost: str | None = None,
    suite: Names = None,
    benchmark: Names = None,
    backbone: Names = None,
    method: Names = None,
) -> Drawing:
    """Draw accuracy over tasks (`curves`), the accuracy `matrix`, or accuracy against a `cost`.

    The name of `out` ends in .pdf, .svg or .png.
    """
    from clbench.leaderboard.figures import KINDS, SUFFIXES, draw

    path = Path(out).expanduser()
    if kind not in KINDS:
        raise unknown_name("kind of figure", kind, KINDS)
    if cost and kind != "cost":
        raise InputError("--cost goes with --kind cost.")
    if path.suffix.lower() not in SUFFIXES or path.is_dir():
        raise InputError(f"Cannot draw into {path}. Give --out a file that ends in {', '.join(SUFFIXES)}.")
    measure = COSTS[named(cost or "flops", COSTS, "cost")]
    rankings, problems = _chosen(folders, suite, benchmark, backbone, method)
    content = draw(kind, rankings, measure, path.suffix.lower())
    with atomic_path(path) as temporary:
        temporary.write_bytes(content)
    return Drawing(path, problems)


def _chosen(
    folders: Folders, suite: Names, benchmark: Names, backbone: Names, method: Names
) -> tuple[list[Ranking], list[str]]:
    """Superseded rows stay out, unless there are no others."""
    found = results_in(folders)
    rankings = rank(found.results)
    for absent in set(listed(suite)) - suites().keys():
        raise unknown_name("suite", absent, suites())
    runs = [entry.runs[0] for ranking in rankings for entry in ranking.rows]
    asked = {"benchmark": listed(benchmark), "backbone": listed(backbone), "method": listed(method)}
    for key, names in asked.items():
        for absent in set(names) - (present := {getattr(run, key) for run in runs}):
            raise unknown_name(key, absent, present, "These folders hold no finished run of it.")
    asked["benchmark"] += [name for each in listed(suite) for name in suites()[each].benchmarks]

    def is_asked(key: str, run: Result) -> bool:
        return not asked[key] or getattr(run, key) in asked[key]

    rankings = [
        ranking.only(lambda entry: is_asked("method", entry.runs[0]))
        for ranking in rankings
        if is_asked("benchmark", ranking.example) and is_asked("backbone", ranking.example)
    ]
    current = [ranking.only(lambda entry: not entry.runs[0].origin.superseded) for ranking in rankings]
    if filled := [ranking for ranking in current if ranking.entries]:
        for title, entry in ((each.title, entry) for each in rankings for entry in each.entries):
            if reason := entry.runs[0].origin.superseded:
                log.warning("Left out: %s in %s (%s).", entry.label, title, reason)
        return filled, found.problems
    if filled := [ranking for ranking in rankings if ranking.entries]:
        return filled, found.problems
    raise InputError(
        "No finished run of a method fits this choice. Pretraining has tables of its own: export those with "
        "`clbench leaderboard --table NAME`."
    )
