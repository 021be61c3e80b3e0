"""The site: an overview, and a page for each suite, benchmark, method, entry and run."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from math import ceil, comb
from pathlib import Path
from typing import Any

from clbench.entries.collect import collect
from clbench.leaderboard import published
from clbench.leaderboard.measures import method_page, relative_cell
from clbench.leaderboard.method_page import built_in_cards, card_of, row_section
from clbench.leaderboard.pages import write_pages
from clbench.leaderboard.pretraining import (
    best_first,
    one_seed_note,
    pretraining_section,
    probed_networks_table,
    sequence_section,
    suite_section,
)
from clbench.leaderboard.rankings import MAX_PAIRS, Section, backbone_table, limits, standings_section
from clbench.leaderboard.run_pages import entry_page, has_page, published_files, run_link, run_page
from clbench.leaderboard.table import Cell, Table, page_of, slug, tables_in
from clbench.protocol.registry import Suite, benchmarks, suites
from clbench.protocol.scenarios import SCENARIOS
from clbench.results.pretraining import (
    compare_strategies,
    sequences,
    summarise_probe_suites,
    superseded_probes,
)
from clbench.results.privacy import for_pages, without_paths
from clbench.results.ranking import Entry, Ranking, rank, with_local_marks
from clbench.results.schema import Notice, Result
from clbench.results.standings import NOISE, Gaps, Standings, standings

Page = tuple[str, dict[str, Any]]

ON_THE_FIRST_PAGE = 5
MAX_PAIRS_OF_A_SITE = 1500
"""Each takes a bootstrap. On a larger site, every table compares fewer of its lower rows."""
_SHORT_RANKING = {"Rank", "Method", "vs. scratch", "Mean rank", "Accuracy", "Stored images", "Seeds"}
_SHORT_STRATEGIES = {"Strategy", "Images", "Probes", "All classes", "vs. retraining"}


class Leaderboard:
    def __init__(
        self,
        results: Sequence[Result],
        metadata: Mapping[str, Any] | None = None,
        *,
        own_data: bool = False,
        complete: bool = True,
    ) -> None:
        """Only with `own_data` do pages hold the user's pictures, file names and paths.

        A `complete` site also has a page for each suite, benchmark and method without results.
        """
        results, self._own_data = with_local_marks(results if own_data else map(for_pages, results)), own_data
        self.results, self.metadata, self.registered = results, metadata or {}, benchmarks()
        self.rankings, self.comparisons = sorted(rank(results), key=self._place), compare_strategies(results)
        ran, self._complete = {run.benchmark for run in results}, complete
        self.suites = [suite for suite in suites().values() if complete or ran.intersection(suite.benchmarks)]
        self._names: Counter[str] = Counter()
        self._gaps = Gaps()
        pairs = sum(min(MAX_PAIRS, comb(len(ranking.entries), 2)) for ranking in self.rankings)
        self._share_of_pairs = min(1, MAX_PAIRS_OF_A_SITE / max(1, pairs))

    def pages(self, problems: Sequence[Notice | str] = ()) -> dict[str, Page]:
        """By file name: the template, and what fills it."""
        notices = [found if isinstance(found, Notice) else Notice(found) for found in problems]
        if not self._own_data:
            notices = [replace(notice, text=without_paths(notice.text)) for notice in notices]

        def about(*names: str) -> Section:
            return {"notices": [notice.text for notice in notices if notice.subjects.intersection(names)]}

        shown = [run for entry in (*self._rows(), *self._probes) for run in entry.runs if has_page(run)]
        # An entry's run keeps its credit where a local folder holds it too.
        runs = {run.id: run for run in shown} | {run.id: run for run in shown if run.origin.entry}
        pages = {
            "index.html": ("overview.html", self._overview | {"notices": [notice.text for notice in notices]})
        }
        for page in self._suites:
            pages[page["page"]] = "suite.html", {"suite": page} | about(*page["benchmarks"])
        for name, page in self._benchmarks.items():
            pages[page_of("benchmark", name)] = "benchmark.html", {"benchmark": page} | about(name)
        for page in self._methods.values():
            pages[page["page"]] = "method.html", page | about(page["name"])
        if self._complete:
            pages["published.html"] = "published.html", published.page(self.rankings)
        for name, metadata in self.metadata.items():
            own = [run for run in self.results if run.origin.entry == name]
            page = entry_page(name, metadata, own, lambda run: run_link(run) if run.id in runs else "")
            pages[page_of("entry", name)] = "entry.html", page
        return pages | {
            page_of("run", key): ("run.html", run_page(run, self.registered, own_data=self._own_data))
            for key, run in runs.items()
        }

    def tables(self) -> dict[str, Table]:
        """The overview only repeats parts of the others."""
        contents = [content for template, content in self.pages().values() if template != "overview.html"]
        return {table.name: table for table in tables_in(contents)}

    @cached_property
    def _overview(self) -> Section:
        alone = [page for page in self._benchmarks.values() if not page["suites"]]
        listed = [*sorted(self._suites, key=_size, reverse=True), *alone]
        leaders = [top for page in listed for top in _leaders(page)]
        shown = {top["page"] for top in leaders}
        scored = [found for found in self.rankings if found.ranked and found.ranked[0].relative is not None]
        # The leader of the largest ranking shows what a relative score is.
        largest = max(scored, key=lambda found: (not found.example.custom, len(found.ranked)), default=None)
        return {
            "example": largest and (largest.ranked[0], relative_cell(largest.ranked[0].relative).text),
            "leaders": leaders,
            "noise": NOISE,
            "other_suites": tuple(page for page in self._suites if page["page"] not in shown),
            "other_benchmarks": tuple(page for page in alone if page["page"] not in shown),
            "methods": tuple(self._methods.values()),
            "entries": self.metadata,
            "failed": [result for result in self.results if result.status == "failed"],
        }

    @cached_property
    def _probes(self) -> list[Entry]:
        rows = (entry for comparison in self.comparisons for entry in comparison.probe_rows())
        # A network from random weights stands beside every stage A.
        return [*{entry.runs[0].id: entry for entry in rows}.values(), *superseded_probes(self.results)]

    def _place(self, ranking: Ranking) -> tuple[bool, bool]:
        """A page starts with the protocol as it stands, and on its own weights."""
        run = ranking.example
        protocol = self.registered.get(run.benchmark)
        return ranking.custom, not (protocol and protocol.backbone == run.backbone)

    def _name(self, wanted: str) -> str:
        name = slug(wanted)
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}.{self._names[name]}"

    @cached_property
    def _benchmarks(self) -> dict[str, Section]:
        rankings, comparisons = defaultdict(list), defaultdict(list)
        for ranking in self.rankings:
            rankings[ranking.example.benchmark].append(ranking)
        for comparison in self.comparisons:
            name = comparison.example.benchmark
            comparisons[name].append(pretraining_section(comparison, self._name(name)))
        probed = [entry.runs[0].benchmark for entry in self._probes]
        names = dict.fromkeys(
            [*(self.registered if self._complete else ()), *rankings, *comparisons, *probed]
        )
        return {name: self._benchmark(name, rankings[name], comparisons[name]) for name in names}

    def _benchmark(self, name: str, rankings: list[Ranking], comparisons: list[Section]) -> Section:
        protocol, figures = self.registered.get(name), published.figures_of([name])
        probes = [entry for entry in self._probes if entry.runs[0].benchmark == name]
        own_stages = sequences(section["comparison"] for section in comparisons)
        return {
            "name": name,
            "page": page_of("benchmark", name),
            "description": "",
            "protocol": protocol,
            "suites": [suite.name for suite in self.suites if name in suite.benchmarks],
            "rankings": [self._section(Standings.of(ranking), name) for ranking in rankings],
            "backbones": backbone_table(rankings, self._name(f"{name}-backbones")),
            "comparisons": comparisons,
            "sequences": [sequence_section(stages, self._name(f"{name}-stages")) for stages in own_stages],
            "summaries": [],
            "probed": probed_networks_table(probes, self._name(f"{name}-networks")) if probes else None,
            "is_filled": bool(rankings or comparisons or probes),
            "command": protocol
            and f"clbench run --method {SCENARIOS[protocol.scenario].example_methods} --benchmark {name}",
            "published": figures and _published(published.figures_table(name, figures, rankings), figures),
        }

    def _section(self, table: Standings, name: str) -> Section:
        pairs = ceil(self._share_of_pairs * min(MAX_PAIRS, comb(len(table.rows), 2)))
        return standings_section(table, self._name(name), self._gaps, pairs)

    @cached_property
    def _suites(self) -> list[Section]:
        summaries = defaultdict(list)
        for summary in summarise_probe_suites(self.results):
            summaries[summary.suite].append(suite_section(summary, self._name(summary.suite)))
        return [self._suite(suite, summaries[suite.name]) for suite in self.suites]

    def _suite(self, suite: Suite, summaries: list[Section]) -> Section:
        members = [self._benchmarks[name] for name in suite.benchmarks if name in self._benchmarks]
        figures = published.figures_of(suite.benchmarks)
        scenario = SCENARIOS[self.registered[suite.benchmarks[0]].scenario]
        found = [] if scenario.kind == "probe" else standings(suite.benchmarks, self.rankings)
        found.sort(key=lambda table: self._place(table.example))
        sections = [self._section(each, suite.name) for each in found]
        comparisons = [section for member in members for section in member["comparisons"]]
        return {
            "name": suite.name,
            "page": page_of("suite", suite.name),
            "description": suite.description,
            "benchmarks": list(suite.benchmarks),
            "rankings": sections,
            "sequences": [section for member in members for section in member["sequences"]],
            "summaries": summaries,
            "comparisons": comparisons,
            "is_filled": bool(sections or summaries or comparisons),
            "command": f"clbench run --method {scenario.example_methods} --suite {suite.name}",
            "published": figures
            and _published(published.suite_table(suite.name, suite.benchmarks, figures), figures),
        }

    @cached_property
    def _methods(self) -> dict[str, Section]:
        # A run from random weights stands in several rankings, and is shown once.
        rows: dict[str, dict[tuple[str, str], Entry]] = defaultdict(dict)
        for entry in self._rows():
            run = entry.runs[0]
            rows[method_page(run)].setdefault((run.origin.entry, run.id), entry)
        listed = (name for name in built_in_cards() if self._complete and not name.startswith("+"))
        names = {page_of("method", name): name for name in listed}
        names |= {method_page(run): run.method for run in self.results if run.status == "complete"}
        return {page: self._method(names[page], page, list(rows[page].values())) for page in sorted(names)}

    def _rows(self) -> Iterator[Entry]:
        for ranking in self.rankings:
            yield from ranking.rows
        for comparison in self.comparisons:
            yield from (point.as_row() for point in comparison.points)

    def _method(self, name: str, page: str, rows: Sequence[Entry]) -> Section:
        probes = defaultdict(list)
        for entry in self._probes:
            if method_page(entry.runs[0]) == page:
                probes[entry.runs[0].benchmark].append(entry)
        shown = [*rows, *(entry for entries in probes.values() for entry in entries)]
        sources = sorted(self.metadata.keys() & {row.runs[0].origin.entry for row in shown})
        submitted = {source: self.metadata[source] for source in sources}
        is_submitted_code = sources and page != page_of("method", name)
        figures = [figure for figure in published.figures() if figure["method"] == name]
        return {
            "name": name,
            "page": page,
            "card": card_of(name, submitted[sources[0]] if is_submitted_code else None),
            "has_results": bool(shown),
            "published": figures and published.figures_table(f"for-{name}", figures, self.rankings),
            "rows": [
                row_section(row, self._name(f"{name}-on-{row.runs[0].benchmark}"), self.registered)
                for row in rows
            ],
            "probes": {
                key: probed_networks_table(found, self._name(f"{name}-on-{key}-networks"))
                for key, found in probes.items()
            },
            "entries": submitted,
        }


def write_site(
    results: Sequence[Result],
    folder: Path,
    metadata: Mapping[str, Any] | None = None,
    problems: Sequence[Notice | str] = (),
    repository: str = "",
    *,
    own_data: bool = False,
    complete: bool = True,
) -> Path:
    pages = Leaderboard(results, metadata, own_data=own_data, complete=complete).pages(problems)
    write_pages(folder, pages, published_files(results), repository)
    return folder / "index.html"


def _published(table: Table, figures: Sequence[published.Figure]) -> Section:
    return {"table": table, "notes": published.notes(figures)}


def _size(suite: Section) -> int:
    """How many ranked figures it has."""
    return sum(len(row.entries) for found in suite["rankings"] for row in found["standings"].ranked)


def _leaders(page: Section) -> Iterator[Section]:
    """Short forms of the tables on a suite's or a benchmark's page."""

    def top(title: str, source: Any, table: Table, columns: set[str], caveats: Sequence[str] = ()) -> Section:
        short = table.without(*set(table.columns) - columns)
        return {key: page[key] for key in ("name", "page", "description")} | {
            "title": title,
            "source": source,
            "table": replace(short, rows=short.rows[:ON_THE_FIRST_PAGE], footnote=""),
            "more": len(short.rows[ON_THE_FIRST_PAGE:]),
            "caveats": caveats,
        }

    for section in page["rankings"]:
        view, found, run = section["views"][0], section["standings"], section["run"]
        # The suite's own page explains the remarks beside a rank.
        ranked = enumerate((row for row in view["table"].rows if not row.is_aside), 1)
        if rows := [replace(row, cells={**row.cells, "Rank": Cell.of(at)}) for at, row in ranked]:
            columns = _SHORT_RANKING | {next(iter(SCENARIOS[run.scenario].columns))}
            caveats = [view["verdict"].removesuffix(NOISE), *limits(found)]
            for row in found.ranked[:ON_THE_FIRST_PAGE]:
                notes = dict.fromkeys(note for entry in row.present for note in entry.runs[0].notes)
                caveats += [f"{row.label}: {note}" for note in notes]
            yield top(run.backbone, found.example, replace(view["table"], rows=rows), columns, caveats)
    for section in page["summaries"]:
        yield top(
            section["summary"].backbone, section["summary"], section["table"], {*section["table"].columns}
        )
    for section in page["comparisons"]:
        run = section["comparison"].example
        if all(run.stage_number >= len(found["names"]) for found in page["sequences"]):
            stage = f", in the last of {len(run.stage_names)} stages" if run.stage_names else ""
            table, caveats = best_first(section["comparison"]), one_seed_note(section["comparison"])
            yield top(run.architecture + stage, section["comparison"], table, _SHORT_STRATEGIES, caveats)


def publish(out: Path) -> tuple[list[Result], Path]:
    """All results below `out` with their shipped references, and the page that shows them."""
    found = collect([out])
    for problem in found.problems:
        logging.getLogger(__name__).warning("Left off the leaderboard: %s", problem)
    return found.results, write_site(
        found.results, out / "site", found.metadata, found.notices, complete=False
    )
