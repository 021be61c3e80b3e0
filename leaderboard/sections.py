"""What the pages show of a ranking and of a suite's standings.

Each comes in a view for every choice of the Replay filter, so that ranks, gaps and verdict follow it.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations, islice
from typing import Any

from clbench.leaderboard import plots, tables
from clbench.leaderboard.measures import COSTS, as_relative
from clbench.leaderboard.paper import paper_table
from clbench.leaderboard.table import Cell, Table, page_of
from clbench.leaderboard.tables import BY_ACCURACY, COVERS
from clbench.plugins.registry import built_in_methods
from clbench.protocol.scenarios import SCENARIOS
from clbench.results.ranking import Entry, Ranking
from clbench.results.standings import NO_WINNER, Gaps, Rival, Standings, describe

LEADERS = 3
MAX_PAIRS = 400
"""Enough for all pairs of 28 rows. In a longer table, only the best rows are compared with the others."""

_COST_PLOTS = {
    "Accuracy against compute": ("flops", "FLOPs of learning"),
    "Accuracy against added state": ("added_bytes", "Bytes kept besides the backbone"),
    "Accuracy against the cost of a prediction": ("prediction_flops", "FLOPs for one image"),
}
_REPLAY = {"no": (False, "without-replay"), "yes": (True, "with-replay")}

Section = dict[str, Any]

ON_THE_FIRST_PAGE = 5
_COLUMNS = (
    "Rank",
    "Method",
    "vs. scratch",
    "Mean rank",
    "Accuracy",
    "Last-Acc",
    "Avg-Acc",
    "Stored images",
    "Seeds",
)


def ranking_section(ranking: Ranking, name: str, gaps: Gaps) -> Section:
    def view(is_shown: Callable[[Entry], bool], table_name: str) -> Section:
        shown = ranking.only(is_shown)
        return {
            "table": tables.ranking_table(shown, table_name, gaps),
            "notes": tables.ranking_notes(shown, gaps),
            "domains": tables.domain_table(shown, f"{table_name}-domains"),
            "leaders": [entry.label for entry in shown.ranked[:LEADERS]],
        }

    rivals = {entry.label: [entry] for entry in ranking.entries if not entry.is_bound}
    is_probe = ranking.example.kind == "probe"
    return {
        "name": name,
        "run": ranking.example,
        "overrides": ranking.overrides,
        "views": _views(view, name, rivals),
        "pairs": _pairs(rivals, gaps),
        "references": [] if is_probe else _references(ranking),
        "curves": {} if is_probe else {"Accuracy after each task": _curves(ranking, rivals)},
        "costs": {title: _by_cost(ranking, list(rivals), *axis) for title, axis in _COST_PLOTS.items()},
        "benchmarks": [],
    }


def standings_section(standings: Standings, name: str, gaps: Gaps) -> Section:
    only = standings.example if len(standings.benchmarks) == 1 else None

    def view(is_shown: Callable[[Entry], bool], table_name: str) -> Section:
        shown = replace(standings, rows=[row for row in standings.rows if is_shown(row.present[0])])
        return {
            "table": tables.standings_table(shown, table_name, gaps),
            "notes": tables.standings_notes(shown, gaps),
            "domains": only and tables.domain_table(only.only(is_shown), f"{table_name}-domains"),
            "leaders": [row.label for row in shown.ranked[:LEADERS]],
        }

    rivals = {row.label: row.present for row in standings.rows if not row.present[0].is_bound}
    complete = {key: rival for key, rival in rivals.items() if len(rival) == len(standings.benchmarks)}
    in_order = [standings.rankings[key] for key in standings.benchmarks if key in standings.rankings]
    return {
        "name": name,
        "run": standings.example.example,
        "overrides": standings.example.overrides,
        "views": _views(view, name, rivals),
        "pairs": _pairs(complete, gaps),
        "references": _references(only) if only else [],
        "curves": {
            "Accuracy after each task" + f" on {found.example.benchmark}" * (not only): _curves(found, rivals)
            for found in in_order
        },
        "costs": {},
        "benchmarks": [found.example.benchmark for found in in_order],
    }


def backbone_table(rankings: Sequence[Ranking], name: str) -> Table | None:
    """The methods that ran on more than one backbone."""
    current = [ranking.only(lambda entry: not entry.runs[0].origin.superseded) for ranking in rankings]
    starts = {
        (row.runs[0].method, found.overrides, row.runs[0].backbone)
        for found in current
        for row in found.ranked
    }
    counts = Counter(start[:2] for start in starts)
    shared = [
        replace(
            found,
            entries=tuple(row for row in found.ranked if counts[row.runs[0].method, found.overrides] > 1),
        )
        for found in current
    ]
    shared = [ranking for ranking in shared if ranking.entries]
    return paper_table(shared, name=name) if shared else None


def _views(
    view: Callable[[Callable[[Entry], bool], str], Section], name: str, rivals: Mapping[str, Rival]
) -> list[Section]:
    """Each lists the filter's `choices` for which it stands. Bounds belong to all."""
    whole = view(lambda _: True, name) | {"choices": ["all"]}
    views, kinds = [whole], {rival[0].replays for rival in rivals.values()}
    for choice, (replays, suffix) in _REPLAY.items():
        if kinds <= {replays}:
            whole["choices"].append(choice)
        elif replays in kinds:
            views.append(view(_with_bounds(replays), f"{name}-{suffix}") | {"choices": [choice]})
    return views


def _with_bounds(replays: bool) -> Callable[[Entry], bool]:
    return lambda entry: entry.is_bound or entry.replays == replays


def _pairs(rivals: Mapping[str, Rival], gaps: Gaps) -> list[tuple[str, str, str]]:
    def sentences(first: str, second: str) -> str:
        one, other = rivals[first], rivals[second]
        by_accuracy = gaps.between(one, other)
        # Over several benchmarks the relative score sets the rank, and accuracy may disagree with it.
        if not (by_accuracy and len(one) > 1 and all(entry.scratch for entry in one)):
            return describe(first, second, by_accuracy)
        by_score = gaps.between(one, other, relative=True)
        return (
            f"{describe(first, second, by_score, of='the relative score, which sets the rank')} "
            f"{describe(first, second, by_accuracy, of='mean accuracy')}"
        )

    return [(*pair, sentences(*pair)) for pair in islice(combinations(rivals, 2), MAX_PAIRS)]


def _bounds(ranking: Ranking) -> list[Entry]:
    return [entry for entry in ranking.rows if entry.is_bound or entry is ranking.reference]


def _curves(ranking: Ranking, rivals: Mapping[str, Rival]) -> plots.Figure:
    scenario, own = SCENARIOS[ranking.example.scenario], ranking.example.benchmark
    seen = "domains" if scenario.by_domain else "tasks" if scenario.score == "avg_acc" else "classes"
    rows = [
        plots.Curves(label, entry.curves, place)
        for place, (label, rival) in enumerate(rivals.items())
        for entry in rival
        if entry.runs[0].benchmark == own
    ]
    rows += [plots.Curves(f"{entry.label} (bound)", entry.curves, None) for entry in _bounds(ranking)]
    return plots.curves_with_bands(rows, f"Accuracy on the seen {seen} (%)")


def _by_cost(ranking: Ranking, rivals: Sequence[str], cost: str, title: str) -> plots.Figure:
    places, bounds = {label: place for place, label in enumerate(rivals)}, _bounds(ranking)
    points = [
        plots.CostPoint(f"{entry.label} (bound)", amount[0], entry.accuracy, None)
        if any(entry is bound for bound in bounds)
        else plots.CostPoint(entry.label, amount[0], entry.accuracy, places[entry.label])
        for entry in ranking.rows
        if (amount := COSTS[cost].of(entry))
    ]
    return plots.points_by_cost(
        points, title, f"{next(iter(SCENARIOS[ranking.example.scenario].columns))} (%)"
    )


def _references(ranking: Ranking) -> list[tuple[str, str, Entry]]:
    """Those that have results."""
    found = [
        ("Scratch", "random weights, trained on all tasks at once", ranking.reference),
        ("Frozen", "the best method that never adapts any backbone and stores no images", _frozen(ranking)),
        ("Joint", "these weights, trained on all tasks at once", ranking.joint),
    ]
    return [(name, meaning, entry) for name, meaning, entry in found if entry]


def _frozen(ranking: Ranking) -> Entry | None:
    """`ranpac` can skip its training. A plug-in's steps prove nothing, as it may train without `fit`."""
    declared, built_in = ranking.frozen, built_in_methods()
    for entry in ranking.ranked:
        run = entry.runs[0]
        never_trained = run.method in built_in and not run.cost.steps
        if entry is declared or (never_trained and not entry.replays):
            return entry
    return None


def example_of(rankings: Sequence[Ranking]) -> Section | None:
    """A real row that shows what a relative score is: the leader of the largest ranking."""
    scored = [found for found in rankings if found.ranked and found.ranked[0].relative is not None]
    if not scored:
        return None
    entry = max(scored, key=lambda found: (not found.example.custom, len(found.ranked))).ranked[0]
    return {"entry": entry, "relative": as_relative(entry.relative)}


def leaders_of(kind: str, page: Section, description: str) -> Section:
    """`page` is what fills a suite's or a benchmark's page."""
    return {
        "name": page["name"],
        "page": page_of(kind, page["name"]),
        "description": description,
        "tops": list(_tops(page)),
    }


def _tops(page: Section) -> Iterator[Section]:
    for section in page["rankings"]:
        view, run = section["views"][0], section["run"]
        if ranked := [row for row in view["table"].rows if not row.is_aside]:
            # The suite's own page explains the remarks beside a rank.
            rows = [
                replace(row, cells=[Cell(str(at), at), *row.cells[1:]])
                for at, row in enumerate(ranked[:ON_THE_FIRST_PAGE], 1)
            ]
            table = replace(view["table"], rows=rows, footnote="")
            short = table.without(*set(table.columns) - set(_COLUMNS))
            top = _top(run.backbone, run.custom, section["overrides"], short, len(ranked) - ON_THE_FIRST_PAGE)
            caveats = (BY_ACCURACY, NO_WINNER, COVERS, *(f"{row.pick}: " for row in rows))
            yield top | {"caveats": [note for note in view["notes"] if note.startswith(caveats)]}
    for section in page["summaries"]:
        summary = section["summary"]
        yield _top(summary.backbone, summary.custom, summary.overrides, section["table"], 0)
    for section in page["comparisons"]:
        comparison = section["comparison"]
        if any(comparison.example.stage_number < len(found["names"]) for found in page["sequences"]):
            continue
        table = replace(section["table"], footnote="").without(
            "Checked", "A's classes", "B's classes", "Objective", "Sees", "Seeds", "Compute"
        )
        run = comparison.example
        title = run.architecture + f", in the last of {len(run.stage_names)} stages" * bool(run.stage_names)
        yield _top(title, comparison.custom, comparison.overrides, table, 0)


def _top(title: str, is_custom: bool, overrides: str, table: Table, more: int) -> Section:
    about = {"title": title, "custom": is_custom, "overrides": overrides}
    return about | {"table": table, "more": max(0, more), "caveats": []}
