"""The figures that a table can show of a row, and their cells."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from clbench.errors import unknown_name
from clbench.leaderboard.table import GAP, Cell, page_of
from clbench.protocol.scenarios import SCENARIOS
from clbench.results.metrics import forgetting_from_best, relative_score
from clbench.results.ranking import Entry, mean_and_deviation
from clbench.results.schema import Metrics, Result
from clbench.results.statistics import Interval, rounded, signed, wilson

PLUS_MINUS = "± gives the 95% interval of the mean over seeds."


@dataclass(frozen=True)
class Measure:
    title: str
    of_run: Callable[[Result, Entry], float | None]
    lower_is_better: bool = False
    unit: str | None = None
    """Of a cost. The others are percentages."""

    def of(self, entry: Entry) -> tuple[float, float | None] | None:
        """The mean over seeds, and their sample standard deviation."""
        values = [value for run in entry.runs if (value := self.of_run(run, entry)) is not None]
        return mean_and_deviation(values) if len(values) == len(entry.runs) else None

    def text(self, entry: Entry) -> str | None:
        if (found := self.of(entry)) is None:
            return None
        mean, deviation = found
        if self.unit is not None:
            return {"s": duration(mean), "": f"{mean:,.0f}"}.get(self.unit) or scaled(mean, self.unit)
        return rounded(mean) + ("" if deviation is None else f" ± {rounded(deviation)}")


def _relative(run: Result, entry: Entry) -> float | None:
    score = relative_score(run.score, entry.scratch or 0)
    return None if score is None else 100 * score


def _from_best(run: Result, _: Entry) -> float | None:
    return forgetting_from_best(run.accuracy) if run.metrics else None


def _metric(name: str) -> Measure:
    titles = (title for each in SCENARIOS.values() for title, field in each.columns.items() if field == name)
    title = min(titles, key=lambda title: title == "Accuracy", default=name)
    return Measure(title, lambda run, _: getattr(run.metrics, name), lower_is_better=name == "forgetting")


COSTS = {
    "flops": Measure("Training compute", lambda run, _: run.cost.flops, True, "FLOP"),
    "seconds": Measure("Time", lambda run, entry: entry.first_seconds(run), True, "s"),
    "added_bytes": Measure("Added state", lambda run, entry: entry.added_bytes(run), True, "B"),
    "prediction_flops": Measure("One prediction", lambda run, _: run.flops_of_a_prediction, True, "FLOP"),
    "memory_images": Measure("Stored images", lambda run, _: run.cost.memory_images, True, ""),
}


def measures() -> dict[str, Measure]:
    metrics = {name: _metric(name) for name in Metrics.model_fields}
    from_best = Measure("Forgetting from best", _from_best, lower_is_better=True)
    return (
        metrics | {"forgetting_from_best": from_best, "relative": Measure("vs. scratch", _relative)} | COSTS
    )


def named(name: str, among: dict[str, Measure], kind: str) -> str:
    """The key of a measure, from that or from its title."""

    def plain(text: str) -> str:
        return "".join(filter(str.isalnum, text.casefold()))

    for key, measure in among.items():
        if plain(name) in (plain(key), plain(measure.title)):
            return key
    raise unknown_name(kind, name, among, f"Choose from {', '.join(among)}.")


def scaled(amount: float, unit: str) -> str:
    prefixes = ["", "k", "M", "G", "T", "P", "E"]
    while amount >= 999.5 and len(prefixes) > 1:
        amount, prefixes = amount / 1000, prefixes[1:]
    return f"{amount:.3g} {prefixes[0]}{unit}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def as_relative(score: float | None) -> str:
    return GAP if score is None else f"{signed(100 * score)}%"


def as_both(entry: Entry | None) -> str:
    """The relative score, and in brackets the accuracy. Without a reference, the accuracy alone."""
    if entry is None:
        return GAP
    accuracy = rounded(entry.accuracy)
    return accuracy if entry.relative is None else f"{as_relative(entry.relative)} ({accuracy})"


def as_interval(found: Interval | None, sign: str = "", unit: str = "") -> str:
    if found is None:
        return GAP
    return f"{rounded(found.mean, sign=sign)}{unit}" + as_margin(found.margin)


def as_margin(margin: float | None) -> str:
    return "" if margin is None else f" ± {rounded(margin)}"


def as_range(accuracy: float, images: int) -> str:
    return " to ".join(rounded(end, 0) for end in wilson(accuracy, images))


def cost_cell(entry: Entry, name: str) -> Cell:
    if name == "memory_images" and entry.is_bound:
        return Cell("all")
    found = COSTS[name].of(entry)
    is_least = name == "seconds" and all(run.may_hide_cached_time for run in entry.runs)
    return Cell("at least " * is_least + (COSTS[name].text(entry) or GAP), found[0] if found else None)


def seeds_cell(entries: Sequence[Entry]) -> Cell:
    text = str(min(len(entry.seeds) for entry in entries))
    text += "".join(f" ({seed} failed)" for entry in entries[:1] for seed in entry.failed_seeds)
    return Cell(text + mixed_precision(entries))


def mixed_precision(entries: Sequence[Entry]) -> str:
    return " (mixed precision)" if any(len(entry.precisions) > 1 for entry in entries) else ""


def method_cell(entry: Entry, label: str, aside: str = "") -> Cell:
    return Cell(label + f" ({aside})" * bool(aside), page=page_of("method", entry.runs[0].method))


def checked_cell(entries: Sequence[Entry]) -> Cell:
    """The weakest mark among them. It leads to their entry, or to a list if they have several."""
    origins = [run.origin for entry in entries for run in entry.runs]
    marks, names = {origin.trust for origin in origins}, sorted({origin.entry for origin in origins} - {""})
    mark = next(mark for mark in ("self-reported", "rescored", "rerun") if mark in marks)
    several = f"{page_of('method', entries[0].runs[0].method)}#entries"
    return Cell(mark, page=several if len(names) > 1 else page_of("entry", names[0]) if names else "")
