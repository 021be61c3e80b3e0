"""The site: an overview, and a page for each suite, benchmark, method, entry and run."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from clbench.entries.collect import collect
from clbench.leaderboard import published
from clbench.leaderboard.method_page import built_in_cards, card_of, row_section
from clbench.leaderboard.pages import write_pages
from clbench.leaderboard.pretraining import (
    pretraining_section,
    probed_networks_table,
    sequence_section,
    suite_section,
)
from clbench.leaderboard.run_pages import entry_page, has_page, published_files, run_link, run_page
from clbench.leaderboard.sections import (
    Section,
    backbone_table,
    example_of,
    leaders_of,
    ranking_section,
    standings_section,
)
from clbench.leaderboard.table import Table, page_of, slug, tables_in
from clbench.protocol.registry import Suite, benchmarks, suites
from clbench.protocol.scenarios import SCENARIOS
from clbench.results.pretraining import (
    compare_strategies,
    sequences,
    summarise_probe_suites,
    superseded_probes,
)
from clbench.results.privacy import for_pages, without_paths
from clbench.results.ranking import Entry, Ranking, rank
from clbench.results.schema import Notice, Result
from clbench.results.standings import Gaps, standings

Page = tuple[str, dict[str, Any]]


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
        results, self._own_data = results if own_data else list(map(for_pages, results)), own_data
        self.results, self.metadata, self.registered = results, metadata or {}, benchmarks()
        self.rankings, self.comparisons = rank(results), compare_strategies(results)
        ran, self._complete = {run.benchmark for run in results}, complete
        self.suites = [suite for suite in suites().values() if complete or ran.intersection(suite.benchmarks)]
        self._names: Counter[str] = Counter()
        self._gaps = Gaps()

    def pages(self, problems: Sequence[Notice | str] = ()) -> dict[str, Page]:
        """By file name: the template, and what fills it."""
        notices = [found if isinstance(found, Notice) else Notice(found) for found in problems]
        if not self._own_data:
            notices = [replace(notice, text=without_paths(notice.text)) for notice in notices]

        def about(*names: str) -> Section:
            return {"notices": [notice.text for notice in notices if notice.subjects.intersection(names)]}

        runs = {
            run.id: run for entry in (*self._rows(), *self._probes) for run in entry.runs if has_page(run)
        }
        pages = {
            "index.html": ("overview.html", self._overview | {"notices": [notice.text for notice in notices]})
        }
        for page in self._suites:
            members = suites()[page["name"]].benchmarks
            pages[page_of("suite", page["name"])] = "suite.html", {"suite": page} | about(*members)
        for name, page in self._benchmarks.items():
            pages[page_of("benchmark", name)] = "benchmark.html", {"benchmark": page} | about(name)
        for name, page in self._methods.items():
            pages[page_of("method", name)] = "method.html", page | about(name)
        for name, metadata in self.metadata.items():
            own = [run for run in self.results if run.origin.entry == name]
            page = entry_page(name, metadata, own, lambda run: run_link(run) * (run.id in runs))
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
        filled = sorted((page for page in self._suites if page["is_filled"]), key=_size, reverse=True)
        leaders = [leaders_of("suite", page, page["description"]) for page in filled]
        leaders += [leaders_of("benchmark", page, "") for page in alone if page["has_rows"]]
        leaders = [found for found in leaders if found["tops"]]
        shown = {found["name"] for found in leaders}
        return {
            "example": example_of(self.rankings),
            "leaders": leaders,
            "other_suites": [
                {
                    "name": page["name"],
                    "description": page["description"],
                    "published": bool(page["published"]),
                }
                for page in self._suites
                if page["name"] not in shown
            ],
            "other_benchmarks": [{"name": page["name"]} for page in alone if page["name"] not in shown],
            "methods": [
                {key: page[key] for key in ("name", "card", "has_results")} for page in self._methods.values()
            ],
            "entries": self.metadata,
            "failed": [result for result in self.results if result.status == "failed"],
        }

    @cached_property
    def _probes(self) -> list[Entry]:
        rows = (entry for comparison in self.comparisons for entry in comparison.probe_rows())
        # A network from random weights stands beside every stage A.
        return [*{entry.runs[0].id: entry for entry in rows}.values(), *superseded_probes(self.results)]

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
        listed = (
            self.registered if self._complete else (name for each in self.suites for name in each.benchmarks)
        )
        names = dict.fromkeys(
            [*listed, *rankings, *comparisons, *(entry.runs[0].benchmark for entry in self._probes)]
        )
        return {name: self._benchmark(name, rankings[name], comparisons[name]) for name in names}

    def _benchmark(self, name: str, rankings: list[Ranking], comparisons: list[Section]) -> Section:
        figures, protocol = published.figures_of([name]), self.registered.get(name)
        against, differences = published.comparison(name, rankings)
        probes = [entry for entry in self._probes if entry.runs[0].benchmark == name]
        own_stages = sequences(section["comparison"] for section in comparisons)
        return {
            "name": name,
            "protocol": protocol,
            "suites": [suite.name for suite in self.suites if name in suite.benchmarks],
            "rankings": [ranking_section(ranking, self._name(name), self._gaps) for ranking in rankings],
            "backbones": backbone_table(rankings, self._name(f"{name}-backbones")),
            "comparisons": comparisons,
            "sequences": [sequence_section(stages, self._name(f"{name}-stages")) for stages in own_stages],
            "summaries": [],
            "probed": probed_networks_table(probes, self._name(f"{name}-networks")) if probes else None,
            "is_filled": bool(rankings or comparisons or probes),
            "has_rows": bool(comparisons or any(found.entries for found in rankings)),
            "command": protocol
            and f"clbench run --method {SCENARIOS[protocol.scenario].example_methods} --benchmark {name}",
            "published": figures and _published(published.benchmark_table(name, figures), figures),
            "against": against if against.rows else None,
            "differences": differences,
        }

    @cached_property
    def _suites(self) -> list[Section]:
        summaries = defaultdict(list)
        for summary in summarise_probe_suites(self.results):
            summaries[summary.suite].append(suite_section(summary, self._name(summary.suite)))
        return [self._suite(suite, summaries[suite.name]) for suite in self.suites]

    def _suite(self, suite: Suite, summaries: list[Section]) -> Section:
        members = [self._benchmarks[name] for name in suite.benchmarks]
        figures = published.figures_of(suite.benchmarks)
        scenario = SCENARIOS[self.registered[suite.benchmarks[0]].scenario]
        found = [] if scenario.kind == "probe" else standings(suite.benchmarks, self.rankings)
        sections = [standings_section(each, self._name(suite.name), self._gaps) for each in found]
        comparisons = [section for member in members for section in member["comparisons"]]
        method = (
            "linear,linear-replay" if figures and figures[0]["table"] == "4" else scenario.example_methods
        )
        return {
            "name": suite.name,
            "description": suite.description,
            "benchmarks": list(suite.benchmarks),
            "rankings": sections,
            "sequences": [section for member in members for section in member["sequences"]],
            "summaries": summaries,
            "comparisons": comparisons,
            "is_filled": bool(sections or summaries or comparisons),
            "command": f"clbench run --method {method} --suite {suite.name}",
            "published": figures
            and _published(published.suite_table(suite.name, suite.benchmarks, figures), figures),
        }

    @cached_property
    def _methods(self) -> dict[str, Section]:
        # A run from random weights stands in several rankings, and is shown once.
        rows: dict[str, dict[tuple[str, str], Entry]] = defaultdict(dict)
        for entry in self._rows():
            run = entry.runs[0]
            rows[run.method].setdefault((run.origin.entry, run.id), entry)
        names = {*rows, *(run.method for run in self.results if run.status == "complete")}
        names |= {name for name in built_in_cards() if self._complete and not name.startswith("+")}
        return {name: self._method(name, list(rows[name].values())) for name in sorted(names)}

    def _rows(self) -> Iterator[Entry]:
        for ranking in self.rankings:
            yield from ranking.rows
        for comparison in self.comparisons:
            yield from (point.as_row() for point in comparison.points)

    def _method(self, name: str, rows: Sequence[Entry]) -> Section:
        probes = defaultdict(list)
        for entry in self._probes:
            if entry.runs[0].method == name:
                probes[entry.runs[0].benchmark].append(entry)
        shown = [*rows, *(entry for entries in probes.values() for entry in entries)]
        by_age = sorted((row.runs[0] for row in shown), key=lambda run: run.environment.finished_at)
        submitted = {
            run.origin.entry: self.metadata[run.origin.entry]
            for run in by_age
            if run.origin.entry in self.metadata
        }
        return {
            "name": name,
            "card": card_of(name, list(submitted.values())),
            "has_results": bool(shown),
            "published": published.method_table(name, self._benchmarks),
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
    return {"table": table, "citation": published.citation(figures), "notes": published.table_notes(figures)}


def _size(suite: Section) -> int:
    """How many ranked figures it has."""
    rankings = [(found["views"][0]["table"].rows, found["benchmarks"]) for found in suite["rankings"]]
    return sum(len(members) for rows, members in rankings for row in rows if not row.is_aside)


def publish(out: Path) -> tuple[list[Result], Path]:
    """All results below `out` with their shipped references, and the page that shows them."""
    found = collect([out])
    for problem in found.problems:
        logging.getLogger(__name__).warning("Left off the leaderboard: %s", problem)
    return found.results, write_site(
        found.results, out / "site", found.metadata, found.notices, complete=False
    )
