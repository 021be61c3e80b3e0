"""A suite's ranking: each method's mean relative score over all the suite's benchmarks."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from clbench.results.identity import standing_key, suite_key
from clbench.results.metrics import relative_score
from clbench.results.ranking import Entry, Ranking


@dataclass(frozen=True)
class Standing:
    """One method and its settings. With a benchmark or a reference missing, its means are gaps."""

    entries: Sequence[Entry | None]
    """For each benchmark of the table."""
    by_accuracy: bool = False

    @property
    def present(self) -> list[Entry]:
        return [entry for entry in self.entries if entry]

    @property
    def label(self) -> str:
        """With the mark of a local row, if it has one on any benchmark."""
        return max((entry.label for entry in self.present), key=len)

    @property
    def unranked_because(self) -> str:
        reasons = [entry.unranked_because for entry in self.present]
        unscored = self.relative is None and len(self.entries) > 1 and not self.by_accuracy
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
        """The mean score that it is ranked by, in percent, for the seeds that it ran on every benchmark."""
        if (self.accuracy if self.by_accuracy else self.relative) is None:
            return {}

        def score(entry: Entry, seed: int) -> float:
            accuracy = entry.by_seed[seed]
            return accuracy if self.by_accuracy else 100 * (relative_score(accuracy, entry.scratch or 0) or 0)

        seeds = set.intersection(*(set(entry.seeds) for entry in self.present))
        return {seed: fmean(score(entry, seed) for entry in self.present) for seed in sorted(seeds)}


@dataclass(frozen=True)
class Standings:
    """On one backbone, with one set of overrides."""

    benchmarks: Sequence[str]
    rankings: Mapping[str, Ranking]
    rows: Sequence[Standing]
    by_accuracy: bool = False
    """With no scratch reference at all, accuracy ranks the rows, over the benchmarks that have been run."""
    not_run: Sequence[str] = ()
    """The suite's benchmarks that are left out for that reason."""

    @property
    def example(self) -> Ranking:
        return next(iter(self.rankings.values()))

    @property
    def ranked(self) -> list[Standing]:
        return [row for row in self.rows if not row.unranked_because]

    def mean_ranks(self) -> dict[str, float]:
        """Among the ranked rows. Equal accuracies share their places."""

        def place(entry: Entry, rivals: Sequence[Entry]) -> float:
            ours, theirs = round(entry.accuracy, 9), [round(rival.accuracy, 9) for rival in rivals]
            return sum(other > ours for other in theirs) + (theirs.count(ours) + 1) / 2

        columns = list(zip(*(row.present for row in self.ranked), strict=True))
        return {row.label: fmean(map(place, row.present, columns)) for row in self.ranked}

    def places_by_accuracy(self) -> dict[str, int]:
        """For the rows whose place would be another, as a weak denominator can cause."""
        in_order = sorted(self.ranked, key=lambda row: -(row.accuracy or 0))
        return {
            row.label: place
            for place, (row, own) in enumerate(zip(in_order, self.ranked, strict=True), 1)
            if row is not own
        }


def standings(benchmarks: Sequence[str], rankings: Iterable[Ranking]) -> list[Standings]:
    groups: dict[tuple[bool, str, str], list[dict[str, Ranking]]] = defaultdict(list)
    for ranking in sorted(rankings, key=lambda found: found.is_superseded):
        run = ranking.example
        if run.benchmark in benchmarks and ranking.entries:
            key = run.custom, run.backbone, suite_key(run)
            # A benchmark that ran on two versions, or on other images, gives two tables.
            if not (free := next((table for table in groups[key] if run.benchmark not in table), None)):
                groups[key].append(free := {})
            free[run.benchmark] = ranking
    return [_standings(benchmarks, table) for key in sorted(groups) for table in groups[key]]


def _standings(benchmarks: Sequence[str], rankings: Mapping[str, Ranking]) -> Standings:
    lines: dict[str, list[dict[str, Entry]]] = defaultdict(list)
    for name, ranking in rankings.items():
        # Verified rows join each other first.
        for entry in sorted(ranking.entries, key=lambda entry: not entry.runs[0].origin.entry):
            alike = lines[standing_key(entry.runs[0])]
            if not (free := next((line for line in alike if name not in line), None)):
                alike.append(free := {})
            free[name] = entry
    by_accuracy = not any(ranking.reference for ranking in rankings.values())
    not_run = [name for name in benchmarks if by_accuracy and name not in rankings]
    shown = [name for name in benchmarks if name not in not_run]
    rows = [Standing(list(map(line.get, shown)), by_accuracy) for alike in lines.values() for line in alike]
    rows.sort(
        key=lambda row: (bool(row.unranked_because), -(row.relative or 0), -(row.accuracy or 0), row.label)
    )
    return Standings(shown, rankings, rows, by_accuracy, not_run)


def _mean(values: Sequence[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if len(present) == len(values) else None
