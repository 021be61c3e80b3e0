"""The tables, notes and plots of a ranking. A benchmark's is that of a suite of one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, islice
from math import inf
from statistics import fmean
from typing import Any

import numpy as np

from clbench.leaderboard import plots, published
from clbench.leaderboard.measures import (
    COSTS,
    PLUS_MINUS,
    amount_cell,
    checked_cell,
    gap_cell,
    mean_cell,
    method_cell,
    range_cell,
    relative_cell,
    score_cell,
    seeds_cell,
)
from clbench.leaderboard.paper import paper_table
from clbench.leaderboard.published import pretraining_note
from clbench.leaderboard.table import Cell, Row, Table, number
from clbench.protocol.registry import built_in_benchmarks
from clbench.protocol.scenarios import SCENARIOS
from clbench.results.ranking import Entry, Ranking, describe_settings
from clbench.results.standings import Gaps, Standing, Standings, describe, record
from clbench.results.statistics import FEW_TEST_IMAGES, interval, rounded

LEADERS = 3
BASELINE = "zero-shot"
MAX_PAIRS = 400
"""Enough for all pairs of 28 rows. In a longer table, only the best rows are compared with the others."""

_SIGNS = f"{PLUS_MINUS} “vs. first” is in points of accuracy, with its 95% interval in brackets."
_COST_COLUMNS = {
    "Stored images": "memory_images",
    "Time": "seconds",
    "Compute": "flops",
    "Added state": "added_bytes",
    "One prediction": "prediction_flops",
}
_TRADE_OFFS = {
    "Compute": "FLOPs of learning",
    "Added state": "Bytes kept besides the backbone",
    "One prediction": "FLOPs for one image",
}
_OF_A_SUITE = {
    "Time": "What one run of each benchmark takes in all, with nothing cached. It depends on the machine.",
    "Compute": "The floating-point operations of learning all the benchmarks.",
    "Added state": "What the method keeps besides one backbone, on the benchmark where that is most.",
    "One prediction": "The floating-point operations that classify one image, averaged over the benchmarks.",
}
_ALSO_OF_A_SUITE = ("auc_acc", "base_acc", "novel_acc", "harmonic_acc")
_REPLAY = {"no": (False, "without-replay"), "yes": (True, "with-replay")}

Section = dict[str, Any]


def ranking_table(ranking: Ranking, name: str = "", gaps: Gaps | None = None) -> Table:
    return standings_table(Standings.of(ranking), name, gaps)


def standings_table(standings: Standings, name: str, gaps: Gaps | None = None) -> Table:
    """Best first, with the bounds last."""
    gaps, moved, ranks = gaps or Gaps(), standings.places_by_accuracy(), standings.mean_ranks()
    has_baseline, rows = any(ranking.baseline(BASELINE) for ranking in standings.rankings.values()), []
    for place, row in enumerate(standings.with_reference, 1):
        aside = row.unranked_because and f"unranked: {row.unranked_because}"
        aside = "reference" if row is standings.reference else aside
        rank = f"{place} ({moved[row.label]} by accuracy)" if row.label in moved else str(place)
        # The verdict has asked for first less this row already.
        lead = gaps.between(standings.rows[0], row) if place > 1 and not aside else None
        behind = gap_cell(lead and -lead)
        cells = {"Rank": Cell("") if aside else Cell(rank, {"": place})}
        cells["Method"] = method_cell(row.present[0], row.label, aside)
        if len(row.entries) == 1:
            cells |= _on_a_benchmark(row.present[0], behind)
        else:
            cells |= _on_a_suite(row, ranks.get(row.label), behind)
        if has_baseline:
            first = {key: cells[key] for key in ("Rank", "Method", "vs. scratch")}
            cells = first | {f"vs. {BASELINE}": _gain(row, standings)} | cells
        cells["Seeds"] = seeds_cell(row.present)
        for title, cost in _COST_COLUMNS.items():
            amount = amount_cell(COSTS[cost].over(row), COSTS[cost].unit)
            cells[title] = Cell("all") if cost == "memory_images" and row.is_bound else amount
        if len(row.entries) > 1:
            cells |= dict(zip(standings.benchmarks, map(score_cell, row.entries), strict=True))
        cells["Checked"] = checked_cell(row.present)
        is_bound = row.is_bound or row is standings.reference
        rows.append(Row(cells, bool(aside), is_bound, "" if is_bound else row.label))
    both = "The score relative to scratch on that benchmark, and in brackets the accuracy."
    each = "The accuracy on that benchmark." if standings.by_accuracy else both
    meanings = dict.fromkeys(standings.benchmarks, each)
    images = sum(standings.example.example.test_counts)
    meanings[f"Range on {images} images"] = "Where the true accuracy may lie, given so few test images (95%)."
    meanings |= _OF_A_SUITE if len(standings.benchmarks) > 1 else {}
    table = Table(name, sorted(rows, key=lambda row: row.is_bound), footnote=_SIGNS, meanings=meanings)
    unknown = [] if any(row.cells.get("ECE", Cell("")).numbers for row in rows) else ["ECE"]
    return table.without(*unknown, *(["vs. scratch"] if standings.by_accuracy else []))


def _gain(row: Standing, standings: Standings) -> Cell:
    found = [ranking.baseline(BASELINE) for ranking in standings.rankings.values()]
    accuracies = [entry.accuracy for entry in found if entry]
    if row.accuracy is None or len(accuracies) < len(row.entries):
        return number(None)
    return number(row.accuracy - fmean(accuracies), sign="+")


def _on_a_benchmark(entry: Entry, behind: Cell) -> dict[str, Cell]:
    (score, _), *others = SCENARIOS[entry.runs[0].scenario].columns.items()
    cells = {"vs. scratch": relative_cell(entry.relative), score: mean_cell(list(entry.by_seed.values()))}
    if (images := sum(entry.runs[0].test_counts)) < FEW_TEST_IMAGES:
        cells[f"Range on {images} images"] = range_cell(entry.accuracy, images)
    cells["vs. first"] = behind
    return cells | {title: _metric([entry], metric) for title, metric in [*others, ("ECE", "ece")]}


def _on_a_suite(row: Standing, rank: float | None, behind: Cell) -> dict[str, Cell]:
    margin = interval(list(row.by_seed.values())).margin if row.by_seed else None
    metrics = SCENARIOS[row.present[0].runs[0].scenario].columns
    return {
        "vs. scratch": relative_cell(row.relative, margin),
        "Mean rank": number(rank),
        "Accuracy": number(row.accuracy, margin if row.by_accuracy else None),
        **{title: _metric(row.entries, key) for title, key in metrics.items() if key in _ALSO_OF_A_SUITE},
        "vs. first": behind,
    }


def _metric(entries: Sequence[Entry | None], name: str) -> Cell:
    # To a bound, no domain is unseen.
    found = [
        entry.metric(name) for entry in entries if entry and not (entry.is_bound and name == "unseen_acc")
    ]
    means = [each[0] for each in found if each]
    return number(fmean(means) if len(means) == len(entries) else None)


def wins_table(standings: Standings, name: str, gaps: Gaps) -> Table | None:
    """The first row against each other one, benchmark by benchmark."""
    if len(standings.benchmarks) < 2 or len(standings.ranked) < 2:
        return None
    (best, *others), rows = standings.ranked, []
    for other in others:
        leads = gaps.by_benchmark(best, other, relative=standings.by_relative_score)
        rows.append(
            {
                "Against": method_cell(other.present[0], other.label),
                **dict(zip(("Wins", "Ties", "Losses"), record(leads), strict=True)),
                **dict(zip(standings.benchmarks, map(gap_cell, leads), strict=True)),
            }
        )
    unit = "the relative score" if standings.by_relative_score else "accuracy"
    lead = f"The lead of {best.label} in points of {unit}, with its 95% interval in brackets."
    meanings = dict.fromkeys(
        standings.benchmarks, f"In a table of wins: the first row's lead in points of {unit}."
    )
    return Table.of(name, rows, footnote=lead, meanings=meanings)


def domain_table(ranking: Ranking, name: str = "") -> Table | None:
    if not (domains := ranking.example.domains):
        return None
    at_end = {f"{domain}, at the end": (-1, at) for at, domain in enumerate(domains)}
    unseen = {f"{domain}, unseen": (at - 1, at) for at, domain in enumerate(domains) if at}

    def row(entry: Entry) -> dict[str, Cell | None]:
        matrix, places = entry.matrix, at_end | ({} if entry.is_bound else unseen)
        found = {title: number(matrix[after][at]) for title, (after, at) in places.items()}
        return {"Method": method_cell(entry, entry.label), **dict.fromkeys(at_end | unseen), **found}

    meanings = dict.fromkeys(at_end, "The accuracy on that domain after the last task.")
    meanings |= dict.fromkeys(unseen, "The accuracy on that domain just before the method learnt from it.")
    return Table.of(name, map(row, ranking.rows), meanings=meanings)


def backbone_table(rankings: Sequence[Ranking], name: str) -> Table | None:
    """The methods that ran on more than one backbone."""
    ranked = [(found.overrides, row.runs[0]) for found in rankings for row in found.ranked]
    starts = {(overrides, run.method, run.backbone) for overrides, run in ranked}
    counts, shared = Counter(start[:2] for start in starts), []
    for found in rankings:
        if rows := tuple(row for row in found.ranked if counts[found.overrides, row.runs[0].method] > 1):
            shared.append(replace(found, entries=rows))
    return paper_table(shared, name=name) if shared else None


def ranking_notes(ranking: Ranking, gaps: Gaps | None = None) -> list[str]:
    """For the terminal, whose reader made the runs."""
    standings = Standings.of(ranking)
    notes = [(gaps or Gaps()).verdict(standings), *standings_notes(standings)]
    if _lacks_a_reference(standings):
        notes.append("For relative scores, run again without --no-reference.")
    return list(filter(None, notes))


def standings_notes(standings: Standings) -> list[str]:
    notes = [*limits(standings), *_caveats(standings)]
    if len(standings.benchmarks) == 1 and standings.reference:
        notes.append(reference_note(standings.example))
    shown = {entry.label for row in standings.rows for entry in row.present}
    for ranking in standings.rankings.values():
        notes += remarks(ranking.only(lambda entry: entry.label in shown))
    return list(dict.fromkeys(notes))


def _lacks_a_reference(standings: Standings) -> bool:
    """One model of the user's own images is compared with nothing, and needs none."""
    run = standings.example.example
    is_lone_model = run.own_data and len(standings.rows) == 1
    return standings.by_accuracy and SCENARIOS[run.scenario].reference_seeds != 0 and not is_lone_model


def limits(standings: Standings) -> Iterator[str]:
    """What even a short form of the table must say."""
    run = standings.example.example
    if _lacks_a_reference(standings):
        cause = f"no scratch reference of {run.architecture} has been trained"
        if paper := published.paper_on_other_weights(standings.rankings, run.backbone):
            cause = f"these weights are not those of {paper}, and {cause}"
        yield f"Rows are ranked by accuracy, among runs on this backbone only: {cause}."
    if standings.not_run:
        covered, lacking = ", ".join(standings.benchmarks), ", ".join(standings.not_run)
        yield f"This table covers {covered}. Nothing has run on {lacking} with this backbone."


def remarks(ranking: Ranking) -> list[str]:
    """What single rows have to say, such as where their settings are not their authors'."""
    notes = []
    for entry in ranking.rows:
        run, own = entry.runs[0], []
        if entry is not ranking.reference:
            own += run.notes
            if run.built_in and (benchmark := built_in_benchmarks().get(run.benchmark)):
                settings = benchmark.published_settings(run.method.partition("+")[0])
                own += settings.notes_on(run.config, run.changed_settings)
        if choices := dict.fromkeys(describe_settings(run.sweep.chosen) for run in entry.runs if run.sweep):
            own.append(f"chosen on validation images: {'; '.join(choices)}.")
        notes += [f"{entry.label}: {note}" for note in own]
    return list(dict.fromkeys(notes))


def reference_note(ranking: Ranking) -> str:
    if ranking.reference is None:
        return "No scratch reference has been trained, so there are no relative scores."
    runs, run = len(ranking.reference.runs), ranking.reference.runs[0]
    kind = "" if run.origin.shipped else "submitted " if run.origin.entry else "local "
    source = f"one {kind}run" if runs == 1 else f"the mean of {runs} {kind}runs"
    source += " that clbench supplies" if run.origin.shipped else ""
    tuned_on = [run.benchmark] if run.sweep else [log.benchmark for log in run.tuning]
    tuning = f"was tuned on validation images of {tuned_on[0]}" if tuned_on else "was not tuned"
    replaced = ", and has since been replaced" if run.origin.superseded else ""
    epochs = run.config.get("epochs")
    return (
        f"Relative to {ranking.example.architecture} from scratch: {rounded(ranking.reference.accuracy)}% "
        f"({source}). That is version {run.reference_version} of the reference, with "
        f"{epochs} {'epoch' if epochs == 1 else 'epochs'}. Its recipe {tuning}{replaced}."
    )


def _caveats(standings: Standings) -> Iterator[str]:
    entries = [entry for row in standings.ranked for entry in row.present]
    if (
        len(standings.benchmarks) == 1
        and (images := sum(standings.example.example.test_counts)) < FEW_TEST_IMAGES
    ):
        yield f"With only {images} test images, the true accuracy may lie anywhere in the range (95%)."
    if len({entry.seeds for entry in entries}) > 1:
        yield (
            "The rows differ in their seeds, and class order alone can move accuracy by several points. "
            "“vs. first” uses only the seeds that two rows share, so it can differ from the gap between "
            "their accuracies."
        )
    if any(len(entry.precisions) > 1 for entry in entries):
        yield (
            "“Mixed precision” marks a row whose seeds ran partly in float32 and partly in half precision. "
            "The option --precision makes a run use the same on every machine."
        )
    if unpinned := sorted({entry.runs[0].benchmark for entry in entries if entry.runs[0].origin.unpinned}):
        yield (
            f"The test labels of {', '.join(unpinned)} are unpinned: clbench has no checksum of them, so the "
            "scores were recomputed from the labels that each entry brought."
        )
    if standings.places_by_accuracy():
        yield (
            "By mean accuracy, the marked rows would have other places. A benchmark on which training from "
            "scratch does badly counts for more in the mean relative score."
        )


def _tuning_note(standings: Standings) -> Iterator[str]:
    tuned = []
    for row in standings.ranked:
        runs = [entry.runs[0] for entry in row.present]
        searches = {log.model_dump_json(): log for run in runs for log in run.tuning}.values()
        trials = sum(len(log.trials) for log in searches) + max(
            len(run.sweep.trials) if run.sweep else 0 for run in runs
        )
        if trials:
            tuned.append(f"{row.label} ({trials})")
    if tuned:
        others = " The others had none." if len(tuned) < len(standings.ranked) else ""
        yield f"Trials of settings on validation images: {', '.join(tuned)}.{others}"
    elif standings.ranked:
        yield "No row's settings were searched for."


def standings_section(standings: Standings, name: str, gaps: Gaps, max_pairs: int = MAX_PAIRS) -> Section:
    run, is_single = standings.example.example, len(standings.benchmarks) == 1
    rivals = [row for row in standings.rows if not row.is_bound]
    pairs = islice(combinations([row for row in rivals if None not in row.entries], 2), max_pairs)
    title = "Accuracy along the stream" if _is_online(standings) else "Accuracy after each task"
    curves = {
        title + ("" if is_single else f" on {benchmark}"): _curves(standings, at)
        for at, benchmark in enumerate(standings.benchmarks)
        if benchmark in standings.rankings and run.kind != "probe"
    }
    return {
        "name": name,
        "run": run,
        "standings": standings,
        "pretraining": pretraining_note(run.backbone, standings.benchmarks),
        "is_online": _is_online(standings),
        "views": _views(standings, name, gaps),
        "pairs": [(first.label, second.label, _comparison(first, second, gaps)) for first, second in pairs],
        "references": _references(standings.example) if is_single and run.kind != "probe" else [],
        "curves": curves,
    }


def _views(standings: Standings, name: str, gaps: Gaps) -> list[Section]:
    """One for each choice of the Replay filter, so that ranks, gaps and verdict follow it."""

    def view(shown: Standings, table_name: str, choice: str) -> Section:
        ranking = replace(shown.example, entries=tuple(row.present[0] for row in shown.rows))
        # Rows that lack most of the benchmarks would fill the table with gaps.
        partial = [row for row in shown.rows if shown.ranked and 2 * len(row.present) < len(row.entries)]
        rest = replace(shown, rows=[row for row in shown.rows if not any(row is other for other in partial)])
        return {
            "table": standings_table(rest, table_name, gaps),
            "partial": partial
            and standings_table(replace(shown, rows=partial), f"{table_name}-partial", gaps),
            "references": [f"{key}: {reference_note(each)}" for key, each in shown.rankings.items()],
            "wins": wins_table(shown, f"{table_name}-wins", gaps),
            "costs": [found for cost in _TRADE_OFFS if (found := _trade_off(rest, cost))],
            "verdict": gaps.verdict(shown),
            "notes": [*standings_notes(rest), *_tuning_note(rest)],
            "domains": len(shown.benchmarks) == 1 and domain_table(ranking, f"{table_name}-domains"),
            "leaders": [row.label for row in shown.ranked[:LEADERS]],
            "choices": [choice],
        }

    views = [view(standings, name, "all")]
    for choice, (replays, suffix) in _REPLAY.items():
        rows = [row for row in standings.rows if row.is_bound or row.present[0].replays == replays]
        if len(rows) == len(standings.rows):
            views[0]["choices"].append(choice)
        elif not all(row.is_bound for row in rows):
            views.append(view(replace(standings, rows=rows), f"{name}-{suffix}", choice))
    return views


def _comparison(first: Standing, second: Standing, gaps: Gaps) -> str:
    labels, by_accuracy = (first.label, second.label), gaps.between(first, second)
    # Over several benchmarks the relative score sets the rank, and accuracy may disagree with it.
    if not (by_accuracy and len(first.entries) > 1 and first.relative is not None):
        return describe(*labels, by_accuracy)
    by_score = gaps.between(first, second, relative=True)
    return (
        f"{describe(*labels, by_score, of='the relative score, which sets the rank')} "
        f"{describe(*labels, by_accuracy, of='mean accuracy')}"
    )


def _series(standings: Standings, place: int, points: dict[float, float]) -> plots.Series:
    row = standings.with_reference[place]
    if row.is_bound or row is standings.reference:
        return plots.Series(f"{row.label} (bound)", points, None, dash=1 + place % 3)
    return plots.Series(row.label, points, place, can_tick=True)


def _is_online(standings: Standings) -> bool:
    return SCENARIOS[standings.example.example.scenario].online


def _curves(standings: Standings, at: int) -> plots.Figure:
    scenario, lines = SCENARIOS[standings.rankings[standings.benchmarks[at]].example.scenario], []
    for place, row in enumerate(standings.with_reference):
        if entry := row.entries[at]:
            curves = np.array(entry.anytime_curves if _is_online(standings) else entry.curves)
            line = _series(standings, place, dict(enumerate(curves.mean(axis=0), 1)))
            has_band = line.can_tick and len(curves) > 1
            lines.append(line._replace(spread=curves.std(axis=0, ddof=1)) if has_band else line)
    seen = "domains" if scenario.by_domain else "tasks" if scenario.score == "avg_acc" else "classes"
    x_title = "Tests, at even distances" if _is_online(standings) else "Tasks learnt"
    return plots.over_tasks(lines, f"Accuracy on the seen {seen} (%)", x_title)


def _trade_off(standings: Standings, title: str) -> Section | None:
    """The score against a cost, and the ranked rows that no other beats in both."""
    cost, is_relative, points = COSTS[_COST_COLUMNS[title]], standings.by_relative_score, []
    for place, row in enumerate(standings.with_reference):
        score = relative_cell(row.relative) if is_relative else number(row.accuracy)
        if (amount := cost.over(row)) is not None and score.value is not None:
            point = _series(standings, place, {amount: score.value})
            point = point._replace(hover=f"{score.text} for {amount_cell(amount, cost.unit).text}")
            # Costs that print alike are equal.
            points.append((float(f"{amount:.3g}"), -score.value, place, point))
    best: list[plots.Series] = []
    highest, ranked = -inf, len(standings.ranked)
    for _, negated, place, point in sorted(points):
        if place < ranked and -negated > highest:
            highest = -negated
            best.append(point)
    if not best:
        return None
    y_title = "Relative to scratch (%)" if is_relative else "Accuracy (%)"
    figure = plots.over_cost([point for *_, point in points], best, _TRADE_OFFS[title], y_title)
    return {"title": title, "best": best, "plot": figure}


def _references(ranking: Ranking) -> list[tuple[str, str, Entry]]:
    found = [
        ("Scratch", "random weights, trained on all tasks at once", ranking.reference),
        ("Frozen", "the best method that never adapts any backbone and stores no images", ranking.frozen),
        ("Joint", "these weights, trained on all tasks at once", ranking.joint),
    ]
    return [(name, meaning, entry) for name, meaning, entry in found if entry]
