"""A run's own page: its accuracy on each class, the classes it confuses, and examples of its mistakes."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from clbench.data.classes import ClassList
from clbench.leaderboard.cells import as_range
from clbench.leaderboard.entry_page import files_of
from clbench.leaderboard.table import Table, page_of
from clbench.protocol.benchmark import Benchmark
from clbench.protocol.stream import NOT_SEEN
from clbench.results.mistakes import read_mistakes
from clbench.results.pretraining import is_set_aside
from clbench.results.ranking import describe_settings, label_of
from clbench.results.rounding import rounded
from clbench.results.schema import Result
from clbench.results.store import MODEL_FILE, PREDICTIONS_FILE, is_whole, read_predictions

MAX_PAIRS = 10


def has_page(run: Result) -> bool:
    folder = run.origin.folder
    if run.status != "complete" or run.stage or is_set_aside(run):
        return False
    return bool(folder and is_whole(folder / PREDICTIONS_FILE))


def run_link(run: Result) -> str:
    return page_of("run", run.id) * has_page(run)


def run_page(run: Result, registered: Mapping[str, Benchmark], *, own_data: bool = False) -> dict[str, Any]:
    assert run.origin.folder is not None
    labels, predictions = read_predictions(run.origin.folder)
    tested = predictions[-1] != NOT_SEEN
    labels, predicted, names = labels[tested], predictions[-1][tested], _class_names(run, registered)

    def name(label: int) -> str:
        return names[label] if 0 <= label < len(names) else f"class {label}"

    totals, right = Counter(labels.tolist()), Counter(labels[labels == predicted].tolist())
    accuracies = {label: 100 * right[label] / total for label, total in totals.items()}
    task_of = {label: at for at, task in enumerate(run.split.tasks, 1) for label in run.split.official(task)}
    classes = [
        {
            "Class": name(label),
            "Task": str(task_of.get(label, "")),
            "Accuracy": rounded(accuracies[label]),
            "Test images": str(totals[label]),
            "95% range": as_range(accuracies[label], totals[label]),
        }
        for label in sorted(accuracies, key=lambda label: (accuracies[label], label))
    ]
    confusions = Counter(map(tuple, np.column_stack([labels, predicted])[labels != predicted].tolist()))
    pairs = [
        {
            "Class": name(label),
            "Taken for": name(guess),
            "Mistakes": str(count),
            "Test images": str(totals[label]),
        }
        for (label, guess), count in confusions.most_common(MAX_PAIRS)
    ]
    is_local = not run.origin.entry
    return {
        "run": run,
        "label": label_of(run),
        "overrides": describe_settings(run.overrides),
        "images": len(labels),
        "range": as_range(run.score, max(1, len(labels))),
        "files": files_of(run),
        "folder": "/".join(run.origin.folder.parts[-4:]),
        "has_model": is_local and (run.origin.folder / MODEL_FILE).is_file(),
        "classes": Table.of(f"classes-{run.id}", classes, ["Class"]),
        "pairs": Table.of(f"confusions-{run.id}", pairs, ["Class", "Taken for"]),
        "mistakes": [
            (name(mistake.label), name(mistake.predicted), mistake)
            for mistake in (read_mistakes(run.origin.folder) if is_local else [])
            # Only own images have a file's name.
            if own_data or not mistake.file
        ],
    }


def _class_names(run: Result, registered: Mapping[str, Benchmark]) -> list[str]:
    """Older results hold none."""
    if run.class_names or run.benchmark not in registered or "dataset" in run.overrides:
        return run.class_names
    try:
        return list(ClassList.shipped(registered[run.benchmark].dataset).names)
    except FileNotFoundError:
        return []
