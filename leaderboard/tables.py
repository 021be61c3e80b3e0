"""A benchmark's ranking and a suite's standings, as tables."""

from collections.abc import Iterator, Sequence

from clbench.leaderboard import published
from clbench.leaderboard.measures import COSTS
from clbench.leaderboard.table import GAP, Cell, Row, Table, page_of
from clbench.protocol.scenarios.base import SCENARIOS
from clbench.results.intervals import FEW_TEST_IMAGES, Interval, interval, paired_difference, verdict, wilson
from clbench.results.ranking import Entry, Ranking, describe_settings
from clbench.results.standings import Standing, Standings

_TEXT_COLUMNS = frozenset({"Method", "Checked"})
COST_COLUMNS = {
    "Time": "seconds",
    "Compute": "flops",
    "Added state": "added_bytes",
    "One prediction": "prediction_flops",
}


def ranking_table(ranking: Ranking, name: str = "") -> Table:
    """Best first, with the scratch reference last."""
    metrics, first = SCENARIOS[ranking.example.scenario].columns, next(iter(ranking.ranked), None)
    score, *others = metrics
    images = sum(ranking.example.test_counts)
    is_few = images < FEW_TEST_IMAGES

    def row(entry: Entry, place: int, aside: str) -> Row:
        behind = (
            paired_difference(entry.by_seed, first.by_seed)
            if first and entry is not first and not aside
            else None
        )
        cells = [
            Cell("" if aside else str(place), place),
            _method(entry, aside),
            Cell(as_relative(entry.relative)),
            Cell(as_interval(interval(list(entry.by_seed.values())))),
            *[Cell(as_range(entry.accuracy, images))] * is_few,
            Cell(as_interval(behind, "+")),
            *(Cell(_mean(entry.metric(metrics[title]))) for title in others),
            Cell(str(len(entry.seeds)) + "".join(f" ({seed} failed)" for seed in entry.failed_seeds)),
            *(_cost(entry, cost) for cost in COST_COLUMNS.values()),
            _checked([entry]),
        ]
        return Row(cells, None if aside else entry.replays, bool(aside))

    rows = [
        row(entry, place, entry.unranked_because and f"unranked: {entry.unranked_because}")
        for place, entry in enumerate(ranking.entries, 1)
    ]
    rows += [row(ranking.reference, len(rows) + 1, "reference")] if ranking.reference else []
    columns = ["Rank", "Method", "vs. scratch", score, *[f"Range on {images} images"] * is_few, "vs. first"]
    return Table(name, [*columns, *others, "Seeds", *COST_COLUMNS, "Checked"], rows, _TEXT_COLUMNS)


def ranking_notes(ranking: Ranking) -> list[str]:
    has_denominator = SCENARIOS[ranking.example.scenario].reference_seeds != 0
    notes = [
        reference_note(ranking) if ranking.reference else _by_accuracy_note([ranking]) * has_denominator,
        few_images_note(sum(ranking.example.test_counts)),
        verdict({entry.label: entry.by_seed for entry in ranking.ranked}, "points"),
    ]
    return [*filter(None, notes), *_caveats(ranking.ranked), *remarks(ranking)]


def remarks(ranking: Ranking) -> list[str]:
    """What single rows have to say."""
    notes = {f"{entry.label}: {note}": None for entry in ranking.entries for note in entry.runs[0].notes}
    swept = [entry for entry in ranking.rows if entry.runs[0].sweep]
    return [*notes, *map(_chosen_note, swept)]


def few_images_note(images: int) -> str:
    note = f"With only {images} test images, the true accuracy may lie anywhere in the range (95%, Wilson)."
    return note * (images < FEW_TEST_IMAGES)


def reference_note(ranking: Ranking) -> str:
    if ranking.reference is None:
        return "No scratch reference yet, so no relative scores: run again without --no-reference."
    runs, origin = len(ranking.reference.runs), ranking.reference.runs[0].origin
    kind = "shipped" if origin.shipped else "submitted" if origin.entry else "local"
    source = f"one {kind} run" if runs == 1 else f"the mean of {runs} {kind} runs"
    accuracy = ranking.reference.accuracy
    return f"Relative to {ranking.example.architecture} from scratch: {accuracy:.1f}% ({source})."


def _by_accuracy_note(rankings: Sequence[Ranking]) -> str:
    run = rankings[0].example
    cause = f"no scratch reference of {run.architecture} has been trained"
    if paper := published.paper_on_other_weights(
        [found.example.benchmark for found in rankings], run.backbone
    ):
        cause = f"these weights are not those of {paper}, and {cause}"
    return (
        f"Rows are ranked by accuracy, among runs on this backbone only: {cause}. "
        "For relative scores, run again without --no-reference."
    )


def standings_table(standings: Standings, name: str) -> Table:
    first, moved = next(iter(standings.ranked), None), standings.places_by_accuracy()
    each = standings.benchmarks if len(standings.benchmarks) > 1 else []

    def row(standing: Standing, place: int) -> Row:
        aside, by_seed = standing.unranked_because, standing.by_seed
        margin = interval(list(by_seed.values())).margin if by_seed else None
        behind = (
            paired_difference(by_seed, first.by_seed)
            if first and standing is not first and not aside
            else None
        )
        spread = "" if margin is None else f" ± {margin:.1f}"
        of_relative, of_accuracy = ("", spread) if standings.by_accuracy else (spread, "")
        elsewhere = f" ({moved[standing.label]} by accuracy)" if standing.label in moved and not aside else ""
        cells = [
            Cell("" if aside else f"{place}{elsewhere}", place),
            _method(standing.present[0], aside and f"unranked: {aside}"),
            Cell(as_relative(standing.relative) + of_relative),
            Cell(GAP if standing.accuracy is None else f"{standing.accuracy:.1f}{of_accuracy}"),
            Cell(as_interval(behind, "+", "" if standings.by_accuracy else "%")),
            *(Cell(as_both(entry)) for entry in standing.entries if each),
            Cell(str(min(len(entry.seeds) for entry in standing.present))),
            _checked(standing.present),
        ]
        return Row(cells, standing.present[0].replays, bool(aside))

    rows = [row(standing, place) for place, standing in enumerate(standings.rows, 1)]
    references = [
        ranking.reference if (ranking := standings.rankings.get(key)) else None
        for key in standings.benchmarks
    ]
    if present := [reference for reference in references if reference]:
        mean = Standing(references).accuracy
        cells = [Cell("", len(rows) + 1), _method(present[0], "the denominator"), Cell(GAP)]
        cells += [Cell(GAP if mean is None else f"{mean:.1f}"), Cell(GAP)]
        cells += [Cell(f"{entry.accuracy:.1f}" if entry else GAP) for entry in references if each]
        rows.append(
            Row(
                [*cells, Cell(str(min(len(entry.seeds) for entry in present))), _checked(present)], None, True
            )
        )
    columns = ["Rank", "Method", "vs. scratch", "Accuracy", "vs. first", *each, "Seeds", "Checked"]
    return Table(name, columns, rows, _TEXT_COLUMNS)


def standings_notes(standings: Standings) -> list[str]:
    scored = {row.label: row.by_seed for row in standings.ranked if row.by_seed}
    notes = [verdict(scored, "points" if standings.by_accuracy else "points of relative score")]
    notes += _caveats([entry for row in standings.ranked for entry in row.present])
    if standings.places_by_accuracy():
        notes.append("Mean accuracy would rank the marked rows otherwise: a weak denominator weighs more.")
    if standings.not_run:
        covered, lacking = ", ".join(standings.benchmarks), ", ".join(standings.not_run)
        notes.append(f"This table covers {covered}. Nothing has run on {lacking} with this backbone.")
    if standings.by_accuracy:
        return list(filter(None, [_by_accuracy_note(list(standings.rankings.values())), *notes]))
    named = len(standings.benchmarks) > 1
    notes += [f"{name}: " * named + reference_note(ranking) for name, ranking in standings.rankings.items()]
    return list(filter(None, notes))


def _caveats(entries: Sequence[Entry]) -> Iterator[str]:
    if len({entry.seeds for entry in entries}) > 1:
        yield (
            "The rows differ in their seeds, and class order alone can move accuracy by several points. "
            "“vs. first” uses only the seeds that two rows share: where it is above zero, the order misleads."
        )
    if unpinned := sorted({entry.runs[0].benchmark for entry in entries if entry.runs[0].origin.unpinned}):
        yield f"The labels of {', '.join(unpinned)} are unpinned: rescoring took an entry's own on trust."


def as_relative(score: float | None) -> str:
    return GAP if score is None else f"{score:+.1%}"


def as_both(entry: Entry | None) -> str:
    """The relative score, and in brackets the accuracy."""
    return f"{as_relative(entry.relative)} ({entry.accuracy:.1f})" if entry else GAP


def as_interval(found: Interval | None, sign: str = "", unit: str = "") -> str:
    if found is None:
        return GAP
    return f"{found.mean:{sign}.1f}{unit}" + ("" if found.margin is None else f" ± {found.margin:.1f}")


def as_range(accuracy: float, images: int) -> str:
    return "{:.0f} to {:.0f}".format(*wilson(accuracy, images))


def _cost(entry: Entry, name: str) -> Cell:
    found = COSTS[name].of(entry)
    return Cell(COSTS[name].text(entry) or GAP, found[0] if found else None)


def _method(entry: Entry, aside: str) -> Cell:
    return Cell(entry.label + f" ({aside})" * bool(aside), page=page_of("method", entry.runs[0].method))


def _checked(entries: Sequence[Entry]) -> Cell:
    """The weakest mark among them."""
    marks = {run.origin.trust for entry in entries for run in entry.runs}
    return Cell(next(mark for mark in ("self-reported", "rescored", "rerun") if mark in marks))


def _chosen_note(entry: Entry) -> str:
    choices = dict.fromkeys(describe_settings(run.sweep.chosen) for run in entry.runs if run.sweep)
    return f"{entry.label}: chosen on validation images: {'; '.join(choices)}."


def _mean(value: tuple[float, float | None] | None) -> str:
    return GAP if value is None else f"{value[0]:.1f}"
