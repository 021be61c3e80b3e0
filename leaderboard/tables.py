"""Rankings as tables of text, the same in the terminal and on the page."""

import pandas as pd

from clbench.results.ranking import Entry, Ranking, describe_settings

_METRICS = {
    "class-incremental": {
        "Last-Acc": "last_acc",
        "Inc-Acc": "inc_acc",
        "Learning": "learning_acc",
        "Forgetting": "forgetting",
    },
    "task-incremental": {"Avg-Acc": "avg_acc", "Learning": "learning_acc", "Forgetting": "forgetting"},
    "probe": {"Accuracy": "last_acc"},
}
GAP = "-"


def ranking_table(ranking: Ranking) -> pd.DataFrame:
    """Best first, with the scratch reference last."""
    rows = [
        _row(entry, "", f"{entry.label} (unranked: {entry.unranked_because})")
        if entry.unranked_because
        else _row(entry, str(place), entry.label)
        for place, entry in enumerate(ranking.entries, 1)
    ]
    if ranking.reference:
        rows.append(_row(ranking.reference, "", f"{ranking.reference.label} (reference)"))
    return pd.DataFrame(rows)


def ranking_notes(ranking: Ranking) -> list[str]:
    notes = [_reference_note(ranking)]
    if len({entry.seeds for entry in ranking.entries}) > 1:
        notes.append(
            "The rows differ in their seeds, and class order alone can move accuracy by several points."
        )
    remarks = {f"{entry.label}: {note}": None for entry in ranking.entries for note in entry.runs[0].notes}
    swept = [entry for entry in [*ranking.entries, ranking.reference] if entry and entry.runs[0].sweep]
    return [*notes, *remarks, *map(_chosen_note, swept)]


def _chosen_note(entry: Entry) -> str:
    choices = dict.fromkeys(describe_settings(run.sweep.chosen) for run in entry.runs if run.sweep)
    return f"{entry.label}: chosen on validation images: {'; '.join(choices)}."


def _reference_note(ranking: Ranking) -> str:
    if ranking.reference is None:
        return "No scratch reference yet, so no relative scores: run again without --no-reference."
    runs = len(ranking.reference.runs)
    source = "one local run" if runs == 1 else f"the mean of {runs} local runs"
    accuracy = ranking.reference.accuracy
    return f"Relative to {ranking.example.architecture} from scratch: {accuracy:.1f}% ({source})."


def _row(entry: Entry, place: str, label: str) -> dict[str, str]:
    metrics = _METRICS[entry.runs[0].scenario]
    return {
        "Rank": place,
        "Method": label,
        "vs. scratch": as_relative(entry.relative),
        **{column: mean_and_spread(entry.metric(name)) for column, name in metrics.items()},
        "Seeds": " ".join([*map(str, entry.seeds), *(f"({seed} failed)" for seed in entry.failed_seeds)]),
        "Time": _duration(entry.cost("seconds")),
        "Compute": scaled(entry.cost("flops"), "FLOP"),
        "State": scaled(entry.cost("state_bytes"), "B"),
    }


def as_relative(score: float | None) -> str:
    return GAP if score is None else f"{score:+.1%}"


def mean_and_spread(value: tuple[float, float | None] | None) -> str:
    if value is None:
        return GAP
    mean, spread = value
    return f"{mean:.1f}" if spread is None else f"{mean:.1f} ± {spread:.1f}"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def scaled(amount: float, unit: str) -> str:
    prefixes = ["", "k", "M", "G", "T", "P", "E"]
    while amount >= 999.5 and len(prefixes) > 1:
        amount, prefixes = amount / 1000, prefixes[1:]
    return f"{amount:.3g} {prefixes[0]}{unit}"
