"""The calls that turn folders of results into a site, a table or a figure. None runs submitted code."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from clbench.entries.collect import Collection, collect
from clbench.entries.verify import entries_in
from clbench.errors import InputError, raise_together, unknown_name
from clbench.files import atomic_path
from clbench.leaderboard.measures import COSTS, measures, named
from clbench.leaderboard.paper import ALL_RESULTS, flat_rows, flat_table, paper_table
from clbench.leaderboard.site import Leaderboard, write_site
from clbench.leaderboard.table import FORMATS, for_file
from clbench.names import listed
from clbench.protocol.registry import suites
from clbench.results.ranking import Ranking, rank
from clbench.results.schema import Result

if TYPE_CHECKING:
    import pandas as pd

Folders = str | Path | Sequence[str | Path] | None
DEFAULT_FOLDERS = (Path("runs"), Path("submissions"))

Names = str | Sequence[str] | None


log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Site:
    page: Path
    problems: list[str]
    """Results that were left out, each with its cause. The site is built from the rest."""


@dataclass(frozen=True)
class Export:
    text: str
    problems: list[str]

    def for_file(self, format: str) -> str:
        return for_file(self.text, format)


def build_leaderboard(
    folders: Folders = None, *, out: str | Path | None = None, repository: str = "", own_data: bool = False
) -> Site:
    """Render all results below `folders`, by default `runs` and `submissions`, into the folder `out`.

    `out` defaults to `site` within the first folder, or here if that holds entries. `repository` is the
    address of the code, which every page then links to. With `own_data`, pages also hold pictures, file names
    and paths of your own images, and should not be published.
    """
    if repository and not repository.startswith(("https://", "http://")):
        raise InputError(
            f"--repository is a web address, such as https://example.org/clbench, not {repository!r}."
        )
    paths = _paths(folders)
    found = _collected(paths)
    default = Path("site") if entries_in(paths[0]) else paths[0] / "site"
    folder = Path(out).expanduser() if out else default
    if folder.is_file():
        raise InputError(f"{folder} is a file, and the site is a folder of pages. Give --out a folder.")
    page = write_site(found.results, folder, found.metadata, found.notices, repository, own_data=own_data)
    return Site(page, found.problems)


def export_table(folders: Folders = None, *, format: str, table: str = ALL_RESULTS) -> Export:
    """One table as csv, markdown or latex. A table's name stands beneath it on the site."""
    if format not in FORMATS:
        raise unknown_name("format", format, ["html", *FORMATS])
    found = results_in(folders)
    tables = (
        {ALL_RESULTS: flat_table(found.results)}
        if table == ALL_RESULTS
        else Leaderboard(found.results).tables()
    )
    if table not in tables:
        raise unknown_name("table", table, [ALL_RESULTS, *tables], "Its name stands beneath it on the site.")
    return Export(FORMATS[format].render(tables[table]), found.problems)


def leaderboard_frame(
    folders: Folders = None, *, table: str = ALL_RESULTS, per_seed: bool = False
) -> "pd.DataFrame":
    """By default a row of numbers for each method, benchmark and backbone; else a table as the site shows it.

    With `per_seed`, each run has its own row. What was left out is in `frame.attrs["problems"]`.
    """
    import pandas as pd

    if per_seed and table != ALL_RESULTS:
        raise InputError("A table of the site has no rows for single seeds. Leave out `table` or `per_seed`.")
    found = results_in(folders)
    if table == ALL_RESULTS:
        frame = pd.DataFrame(flat_rows(found.results, per_seed=per_seed))
    elif table in (tables := Leaderboard(found.results).tables()):
        frame = pd.DataFrame(tables[table].texts(), columns=tables[table].columns)
    else:
        raise unknown_name("table", table, [ALL_RESULTS, *tables])
    frame.attrs["problems"] = found.problems
    return frame


def results_in(folders: Folders) -> Collection:
    return _collected(_paths(folders))


def _paths(folders: Folders) -> list[Path]:
    if not folders:
        return [path for path in DEFAULT_FOLDERS if path.is_dir()] or [DEFAULT_FOLDERS[0]]
    return [
        Path(folder).expanduser() for folder in ([folders] if isinstance(folders, str | Path) else folders)
    ]


def _collected(paths: Sequence[Path]) -> Collection:
    raise_together(
        f"There is no folder {path}. Give the --out of a run." for path in paths if not path.is_dir()
    )
    found = collect(paths)
    if not found.results and not found.problems:
        raise InputError(
            f"There are no results in {', '.join(map(str, paths))}. Make some with `clbench run`."
        )
    return found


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
