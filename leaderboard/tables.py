"""A benchmark's ranking and a suite's standings, as tables."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from clbench.leaderboard import published
from clbench.leaderboard.measures import (
    PLUS_MINUS,
    as_both,
    as_interval,
    as_margin,
    as_range,
    as_relative,
    checked_cell,
    cost_cell,
    method_cell,
    seeds_cell,
)
from clbench.leaderboard.table import GAP, Cell, Row, Table
from clbench.protocol.registry import built_in_benchmarks
from clbench.protocol.scenarios import SCENARIOS
from clbench.results.ranking import Entry, Ranking, describe_settings
from clbench.results.schema import Result
from clbench.results.standings import Gaps, Rival, Standing, Standings
from clbench.results.statistics import FEW_TEST_IMAGES, interval, rounded

COVERS = "This table covers"
BY_ACCURACY = "Rows are ranked by accuracy"
_TEXT_COLUMNS = frozenset({"Method", "Checked"})
_SIGNS = f"{PLUS_MINUS} “vs. first” is in points of accuracy, with its 95% interval in brackets."
COST_COLUMNS = {
    "Stored images": "memory_images",
    "Time": "seconds",
    "Compute": "flops",
    "Added state": "added_bytes",
    "One prediction": "prediction_flops",
}

Cells = dict[str, Cell]


def ranking_table(ranking: Ranking, name: str = "", gaps: Gaps | None = None) -> Table:
    """Best first, with the bounds last."""
    metrics, first = SCENARIOS[ranking.example.scenario].columns, ranking.ranked[:1]
    (score, *others), images, known = metrics, sum(ranking.example.test_counts), gaps or Gaps()

    def row(entry: Entry, place: int, aside: str) -> tuple[Cells, Row]:
        cells = {
            "Rank": Cell("" if aside else str(place), place),
            "Method": method_cell(entry, entry.label, aside),
            "vs. scratch": Cell(as_relative(entry.relative)),
            score: Cell(as_interval(interval(list(entry.by_seed.values())))),
        }
        if images < FEW_TEST_IMAGES:
            cells[f"Range on {images} images"] = Cell(as_range(entry.accuracy, images))
        cells["vs. first"] = _behind(known, [entry], first if place > 1 and not aside else [])
        cells |= {title: _metric(entry, metrics[title]) for title in others}
        cells["Seeds"] = seeds_cell([entry])
        cells |= {title: cost_cell(entry, cost) for title, cost in COST_COLUMNS.items()}
        is_bound = entry.is_bound or entry is ranking.reference
        look = Row(
            [], None if aside else entry.replays, bool(aside), is_bound, "" if is_bound else entry.label
        )
        return cells | {"Checked": checked_cell([entry])}, look

    rows = [
        row(entry, place, entry.unranked_because and f"unranked: {entry.unranked_because}")
        for place, entry in enumerate(ranking.entries, 1)
    ]
    rows += [row(ranking.reference, len(rows) + 1, "reference")] if ranking.reference else []
    meanings = {
        f"Range on {images} images": "Where the true accuracy may lie, given so few test images (95%)."
    }
    return _table(name, rows, meanings, has_reference=ranking.reference is not None)


def domain_table(ranking: Ranking, name: str = "") -> Table | None:
    if not (domains := ranking.example.domains):
        return None
    at_end = {f"{domain}, at the end": (-1, at) for at, domain in enumerate(domains)}
    unseen = {f"{domain}, unseen": (at - 1, at) for at, domain in enumerate(domains) if at}

    def row(entry: Entry) -> Cells:
        matrix, places = entry.matrix, at_end | ({} if entry.is_bound else unseen)
        found = {title: Cell(rounded(matrix[after][at])) for title, (after, at) in places.items()}
        return {"Method": method_cell(entry, entry.label)} | dict.fromkeys(at_end | unseen, Cell(GAP)) | found

    meanings = dict.fromkeys(at_end, "The accuracy on that domain after the last task.")
    meanings |= dict.fromkeys(unseen, "The accuracy on that domain just before the method learnt from it.")
    return Table.of(name, map(row, ranking.rows), ["Method"], meanings=meanings)


def ranking_notes(ranking: Ranking, gaps: Gaps | None = None) -> list[str]:
    has_denominator = SCENARIOS[ranking.example.scenario].reference_seeds != 0
    notes = [
        (gaps or Gaps()).verdict({entry.label: [entry] for entry in ranking.ranked}),
        reference_note(ranking) if ranking.reference else _by_accuracy_note([ranking]) * has_denominator,
        few_images_note(sum(ranking.example.test_counts)),
    ]
    return [*filter(None, notes), *_caveats([[entry] for entry in ranking.ranked]), *remarks(ranking)]


def remarks(ranking: Ranking) -> list[str]:
    """What single rows have to say."""
    notes = {f"{entry.label}: {note}": None for entry in ranking.entries for note in entry.runs[0].notes}
    swept = [entry for entry in ranking.rows if entry.runs[0].sweep]
    return [*notes, *_settings_notes(ranking.entries), *map(_chosen_note, swept)]


def _settings_notes(entries: Sequence[Entry], *, named: bool = False) -> list[str]:
    """Where a row's settings are not its authors'."""
    places: dict[str, list[str]] = defaultdict(list)
    for entry in entries:
        run = entry.runs[0]
        if run.built_in and (benchmark := built_in_benchmarks().get(run.benchmark)):
            for note in benchmark.published_settings(run.method.partition("+")[0]).notes:
                places[f"{entry.label}: {note}"].append(run.benchmark)
    return [f"{note} ({', '.join(names)})" if named else note for note, names in places.items()]


def few_images_note(images: int) -> str:
    note = f"With only {images} test images, the true accuracy may lie anywhere in the range (95%, Wilson)."
    return note * (images < FEW_TEST_IMAGES)


def reference_note(ranking: Ranking) -> str:
    if ranking.reference is None:
        return "No scratch reference yet, so no relative scores: run again without --no-reference."
    runs, origin = len(ranking.reference.runs), ranking.reference.runs[0].origin
    kind = "" if origin.shipped else "submitted " if origin.entry else "local "
    source = f"one {kind}run" if runs == 1 else f"the mean of {runs} {kind}runs"
    source += " that clbench supplies" * origin.shipped
    accuracy = rounded(ranking.reference.accuracy)
    return (
        f"Relative to {ranking.example.architecture} from scratch: {accuracy}% ({source}). "
        f"{_recipe_note(ranking.reference.runs[0])}"
    )


def _recipe_note(reference: Result) -> str:
    tuned_on = [reference.benchmark] if reference.sweep else [log.benchmark for log in reference.tuning]
    tuning = f"was tuned on validation images of {tuned_on[0]}" if tuned_on else "was not tuned"
    replaced = ", and has since been replaced" if reference.origin.superseded else ""
    return (
        f"That is version {reference.reference_version} of the reference, with "
        f"{reference.config.get('epochs')} epochs. Its recipe {tuning}{replaced}."
    )


def _by_accuracy_note(rankings: Sequence[Ranking]) -> str:
    run = rankings[0].example
    cause = f"no scratch reference of {run.architecture} has been trained"
    if paper := published.paper_on_other_weights(
        [found.example.benchmark for found in rankings], run.backbone
    ):
        cause = f"these weights are not those of {paper}, and {cause}"
    return (
        f"{BY_ACCURACY}, among runs on this backbone only: {cause}. "
        "For relative scores, run again without --no-reference."
    )


def standings_table(standings: Standings, name: str, gaps: Gaps | None = None) -> Table:
    first, moved, known = standings.ranked[:1], standings.places_by_accuracy(), gaps or Gaps()
    each, ranks = standings.benchmarks if len(standings.benchmarks) > 1 else [], standings.mean_ranks()

    def row(standing: Standing, place: int, aside: str, *, is_reference: bool = False) -> tuple[Cells, Row]:
        by_seed, present, label = standing.by_seed, standing.present, standing.label
        spread = as_margin(interval(list(by_seed.values())).margin if by_seed else None)
        of_relative, of_accuracy = ("", spread) if standings.by_accuracy else (spread, "")
        elsewhere = f" ({moved[label]} by accuracy)" if label in moved else ""
        cells = {
            "Rank": Cell("" if aside else f"{place}{elsewhere}", place),
            "Method": method_cell(present[0], label, aside),
            "vs. scratch": Cell(as_relative(standing.relative) + of_relative),
            **({"Mean rank": Cell(GAP if aside else rounded(ranks[label]))} if each else {}),
            "Accuracy": Cell(GAP if standing.accuracy is None else rounded(standing.accuracy) + of_accuracy),
            "vs. first": _behind(known, present, first[0].present if place > 1 and not aside else []),
            **{
                benchmark: Cell(as_both(entry))
                for benchmark, entry in zip(each, standing.entries, strict=False)
            },
            "Stored images": cost_cell(
                max(present, key=lambda entry: entry.cost("memory_images")), "memory_images"
            ),
            "Seeds": seeds_cell(present),
            "Checked": checked_cell(present),
        }
        is_bound = is_reference or present[0].is_bound
        return cells, Row([], present[0].replays, bool(aside), is_bound, "" if is_bound else label)

    rows = [
        row(standing, place, standing.unranked_because and f"unranked: {standing.unranked_because}")
        for place, standing in enumerate(standings.rows, 1)
    ]
    references = [
        found.reference if (found := standings.rankings.get(key)) else None for key in standings.benchmarks
    ]
    if any(references):
        scratch = Standing([entry and replace(entry, scratch=None) for entry in references])
        rows.append(row(scratch, len(rows) + 1, "reference", is_reference=True))
    both = "The score relative to scratch on that benchmark, and in brackets the accuracy."
    meanings = dict.fromkeys(each, "The accuracy on that benchmark." if standings.by_accuracy else both)
    return _table(name, rows, meanings, has_reference=not standings.by_accuracy)


def standings_notes(standings: Standings, gaps: Gaps | None = None) -> list[str]:
    rivals, named = {row.label: row.present for row in standings.ranked}, len(standings.benchmarks) > 1
    notes = [(gaps or Gaps()).verdict(rivals, relative=named and not standings.by_accuracy)]
    notes += _caveats(list(rivals.values()))
    if standings.places_by_accuracy():
        notes.append(
            "By mean accuracy, the marked rows would have other places. A benchmark on which training from "
            "scratch does badly counts for more in the mean relative score."
        )
    shown = [entry for row in standings.rows for entry in row.present]
    notes += dict.fromkeys(f"{entry.label}: {note}" for entry in shown for note in entry.runs[0].notes)
    notes += _settings_notes(shown, named=named)
    if standings.not_run:
        covered, lacking = ", ".join(standings.benchmarks), ", ".join(standings.not_run)
        notes.append(f"{COVERS} {covered}. Nothing has run on {lacking} with this backbone.")
    if standings.by_accuracy:
        return list(filter(None, [_by_accuracy_note(list(standings.rankings.values())), *notes]))
    notes += [f"{name}: " * named + reference_note(ranking) for name, ranking in standings.rankings.items()]
    return list(filter(None, notes))


def _table(
    name: str, rows: list[tuple[Cells, Row]], meanings: Mapping[str, str], *, has_reference: bool
) -> Table:
    columns = list(rows[0][0]) if rows else []
    filled = [replace(look, cells=list(cells.values())) for cells, look in rows]
    filled.sort(key=lambda row: row.is_bound)
    table = Table(name, columns, filled, _TEXT_COLUMNS, footnote=_SIGNS, meanings=meanings)
    return table if has_reference else table.without("vs. scratch")


def _behind(gaps: Gaps, rival: Rival, first: Rival) -> Cell:
    # The verdict has asked for first less rival already.
    gap = gaps.between(first, rival) if first else None
    return Cell(str(-gap) if gap else GAP)


def _metric(entry: Entry, name: str) -> Cell:
    # To a bound, no domain is unseen.
    found = None if entry.is_bound and name == "unseen_acc" else entry.metric(name)
    return Cell(GAP if found is None else rounded(found[0]))


def _caveats(rivals: Sequence[Rival]) -> Iterator[str]:
    entries = [entry for rival in rivals for entry in rival]
    if len({entry.seeds for entry in entries}) > 1:
        yield (
            "The rows differ in their seeds, and class order alone can move accuracy by several points. "
            "“vs. first” uses only the seeds that two rows share, so it can differ from the gap between "
            "their accuracies."
        )
    if any(len(entry.precisions) > 1 for entry in entries):
        yield (
            "“Mixed precision” marks a row whose seeds ran partly in float32 and partly in half precision. "
            "`--precision` makes a run use the same on every machine."
        )
    if unpinned := sorted({entry.runs[0].benchmark for entry in entries if entry.runs[0].origin.unpinned}):
        yield (
            f"The test labels of {', '.join(unpinned)} are unpinned: clbench has no checksum of them, so the "
            "scores were recomputed from the labels that each entry brought."
        )


def _chosen_note(entry: Entry) -> str:
    choices = dict.fromkeys(describe_settings(run.sweep.chosen) for run in entry.runs if run.sweep)
    return f"{entry.label}: chosen on validation images: {'; '.join(choices)}."
