"""The site: an overview, and a page for each suite, benchmark, method and run."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from clbench.leaderboard import published
from clbench.leaderboard.pages import write_pages
from clbench.leaderboard.probe_sections import pretraining_section, suite_section
from clbench.leaderboard.run_page import has_page, run_page
from clbench.leaderboard.sections import (
    Section,
    backbone_table,
    ranking_section,
    row_section,
    standings_section,
)
from clbench.leaderboard.table import Table, page_of, slug
from clbench.protocol.registry import Suite, benchmarks, suites
from clbench.protocol.scenarios.base import SCENARIOS
from clbench.results.pretraining import compare_strategies
from clbench.results.probes import summarise_probe_suites
from clbench.results.ranking import Entry, Ranking, rank
from clbench.results.schema import Result
from clbench.results.standings import standings

Page = tuple[str, dict[str, Any]]


class Leaderboard:
    def __init__(self, results: Sequence[Result], metadata: Mapping[str, Any] | None = None) -> None:
        self.results, self.metadata, self.registered = results, metadata or {}, benchmarks()
        self.rankings, self.comparisons = rank(results), compare_strategies(results)
        self._names: Counter[str] = Counter()

    def pages(self, problems: Sequence[str] = ()) -> dict[str, Page]:
        """By file name: the template, and what fills it."""
        overview = {
            "suites": self._suites,
            "others": [page for page in self._benchmarks.values() if page["has_rows"] and not page["suites"]],
            "methods": sorted(self._methods),
            "entries": self.metadata,
            "runs": sum(result.status == "complete" for result in self.results),
            "failed": [result for result in self.results if result.status == "failed"],
            "problems": len(problems),
        }
        return {
            "index.html": ("overview.html", overview),
            **{page_of("suite", page["name"]): ("suite.html", {"suite": page}) for page in self._suites},
            **{
                page_of("benchmark", key): ("benchmark.html", {"benchmark": page})
                for key, page in self._benchmarks.items()
            },
            **{page_of("method", key): ("method.html", page) for key, page in self._methods.items()},
            **{
                page_of("run", run.id): ("run.html", run_page(run, self.registered))
                for entry in self._rows()
                for run in filter(has_page, entry.runs)
            },
        }

    def tables(self) -> dict[str, Table]:
        return {table.name: table for table in _tables_in([content for _, content in self.pages().values()])}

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
        names = dict.fromkeys([*self.registered, *rankings, *comparisons])
        return {name: self._benchmark(name, rankings[name], comparisons[name]) for name in names}

    def _benchmark(self, name: str, rankings: list[Ranking], comparisons: list[Section]) -> Section:
        figures, protocol = published.figures_of([name]), self.registered.get(name)
        against, differences = published.comparison(name, rankings)
        return {
            "name": name,
            "protocol": protocol,
            "suites": [suite.name for suite in suites().values() if name in suite.benchmarks],
            "rankings": [ranking_section(ranking, self._name(name)) for ranking in rankings],
            "backbones": backbone_table(rankings, self._name(f"{name}-backbones")),
            "comparisons": comparisons,
            "is_filled": bool(rankings or comparisons),
            "has_rows": bool(comparisons or any(found.entries for found in rankings)),
            "command": protocol
            and f"clbench run --method {SCENARIOS[protocol.scenario].example_methods} --benchmark {name}",
            "published": figures and _published(published.benchmark_table(name, figures), figures),
            "against": against if against.rows else None,
            "differences": differences,
        }

    @cached_property
    def _suites(self) -> list[Section]:
        """Those with results first."""
        summaries = defaultdict(list)
        for summary in summarise_probe_suites(self.results):
            summaries[summary.suite].append(suite_section(summary, self._name(summary.suite)))
        pages = [self._suite(suite, summaries[suite.name]) for suite in suites().values()]
        return sorted(pages, key=lambda page: not page["is_filled"])

    def _suite(self, suite: Suite, summaries: list[Section]) -> Section:
        members = [self._benchmarks[name] for name in suite.benchmarks]
        figures = published.figures_of(suite.benchmarks)
        scenario = SCENARIOS[self.registered[suite.benchmarks[0]].scenario]
        found = [] if scenario.kind == "probe" else standings(suite.benchmarks, self.rankings)
        sections = [standings_section(each, self._name(suite.name)) for each in found]
        comparisons = [section for member in members for section in member["comparisons"]]
        method = (
            "linear,linear-replay" if figures and figures[0]["table"] == "4" else scenario.example_methods
        )
        return {
            "name": suite.name,
            "description": suite.description,
            "benchmarks": members,
            "standings": sections,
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
        return {name: self._method(name, list(entries.values())) for name, entries in rows.items()}

    def _rows(self) -> Iterator[Entry]:
        for ranking in self.rankings:
            yield from ranking.rows
        for comparison in self.comparisons:
            yield from (point.as_row() for point in comparison.points)

    def _method(self, name: str, rows: Sequence[Entry]) -> Section:
        submitted = sorted({row.runs[0].origin.entry for row in rows} & self.metadata.keys())
        return {
            "name": name,
            "rows": [row_section(row, self._name(f"{name}-on-{row.runs[0].benchmark}")) for row in rows],
            "entries": {key: self.metadata[key] for key in submitted},
        }


def write_site(
    results: Sequence[Result],
    folder: Path,
    metadata: Mapping[str, Any] | None = None,
    problems: Sequence[str] = (),
) -> Path:
    write_pages(folder, Leaderboard(results, metadata).pages(problems))
    return folder / "index.html"


def _published(table: Table, figures: Sequence[published.Figure]) -> Section:
    return {"table": table, "citation": published.citation(figures), "notes": published.table_notes(figures)}


def _tables_in(content: object) -> Iterator[Table]:
    if isinstance(content, Table):
        yield content
    elif isinstance(content, dict | list):
        for item in content.values() if isinstance(content, dict) else content:
            yield from _tables_in(item)
