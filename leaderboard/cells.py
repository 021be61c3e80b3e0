"""The cells that several tables have."""

from collections.abc import Sequence

from clbench.leaderboard.measures import COSTS
from clbench.leaderboard.table import GAP, Cell, page_of
from clbench.results.intervals import Interval, wilson
from clbench.results.ranking import Entry
from clbench.results.rounding import rounded, signed

PLUS_MINUS = "± gives the 95% interval of the mean over seeds."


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
