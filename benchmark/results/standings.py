"""A suite's ranking: each method's mean relative score over all the suite's benchmarks."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from clbench.results.metrics import relative_score
from clbench.results.probes import probe_overrides
from clbench.results.ranking import Entry, Ranking, describe_settings, row_key


@dataclass(frozen=True)
class Standing:
    """One method and its settings. With a benchmark or a reference missing, its means are gaps."""

    entries: Sequence[Entry | None]
    """For each benchmark of the suite."""

    @property
    def present(self) -> list[Entry]:
        return [entry for entry in self.entries if entry]

    @property
    def label(self) -> str:
        return self.present[0].label

    @property
    def unranked_because(self) -> str:
        reasons = [entry.unranked_because for entry in self.present]
        # On one benchmark, accuracy gives the order that relative scores would.
        unscored = self.relative is None and len(self.entries) > 1
        gap = "lacks a benchmark" if None in self.entries else "lacks a reference" * unscored
        return next(filter(None, [*reasons, gap]), "")

    @property
    def accuracy(self) -> float | None:
        return None if None in self.entries else fmean(entry.accuracy for entry in self.present)

    @property
    def relative(self) -> float | None:
        return _mean([entry.relative if entry else None for entry in self.entries])

    @property
    def by_seed(self) -> dict[int, float]:
        """The mean relative score in percent, for the seeds that it ran on every benchmark."""
        if self.relative is None:
            return {}
        seeds = set.intersection(*(set(entry.seeds) for entry in self.present))
        return {
            seed: 100 * fmean(relative_score(e.by_seed[seed], e.scratch or 0) or 0 for e in self.present)
            for seed in sorted(seeds)
        }


@dataclass(frozen=True)
class Standings:
    """On one backbone, with one set of overrides."""

    benchmarks: Sequence[str]
    rankings: Mapping[str, Ranking]
    rows: Sequence[Standing]

    @property
    def example(self) -> Ranking:
        return next(iter(self.rankings.values()))

    @property
    def ranked(self) -> list[Standing]:
        return [row for row in self.rows if not row.unranked_because]

    def places_by_accuracy(self) -> dict[str, int]:
        """For the rows whose place would be another, as a weak denominator can cause."""
        in_order = sorted(self.ranked, key=lambda row: -(row.accuracy or 0))
        return {
            row.label: place
            for place, (row, own) in enumerate(zip(in_order, self.ranked, strict=True), 1)
            if row is not own
        }


def standings(benchmarks: Sequence[str], rankings: Iterable[Ranking]) -> list[Standings]:
    groups: dict[tuple[bool, str, str, str], list[dict[str, Ranking]]] = defaultdict(list)
    for ranking in sorted(rankings, key=lambda found: -found.example.benchmark_version):
        run = ranking.example
        if run.benchmark in benchmarks and ranking.entries:
            key = (
                run.custom,
                run.backbone,
                run.fingerprints.weights,
                describe_settings(probe_overrides(run)),
            )
            # A benchmark that ran on two versions, or on other images, gives two tables.
            if not (free := next((table for table in groups[key] if run.benchmark not in table), None)):
                groups[key].append(free := {})
            free[run.benchmark] = ranking
    return [_standings(benchmarks, table) for key in sorted(groups) for table in groups[key]]


def _standings(benchmarks: Sequence[str], rankings: Mapping[str, Ranking]) -> Standings:
    lines: dict[str, list[dict[str, Entry]]] = defaultdict(list)
    for name, ranking in rankings.items():
        for entry in ranking.entries:
            alike = lines[row_key(entry.runs[0])]
            if not (free := next((line for line in alike if name not in line), None)):
                alike.append(free := {})
            free[name] = entry
    rows = [Standing([line.get(name) for name in benchmarks]) for alike in lines.values() for line in alike]
    rows.sort(
        key=lambda row: (bool(row.unranked_because), -(row.relative or 0), -(row.accuracy or 0), row.label)
    )
    return Standings(benchmarks, rankings, rows)


def _mean(values: Sequence[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if len(present) == len(values) else None
