"""Every score, from per-image predictions. Accuracies are percentages."""

import hashlib
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from clbench.protocol.splits import Split
from clbench.results.schema import InDistribution, Metrics


def labels_digest(labels: np.ndarray) -> str:
    return hashlib.sha256(labels.astype("<i8").tobytes()).hexdigest()


def count_per_task(split: Split, labels: np.ndarray) -> list[int]:
    return [int(np.isin(labels, split.official(classes)).sum()) for classes in split.tasks]


def accuracy_matrix(split: Split, labels: np.ndarray, predictions: np.ndarray) -> list[list[float]]:
    """Row t holds the accuracy on tasks 0..t after learning task t."""
    members = [np.isin(labels, split.official(classes)) for classes in split.tasks]
    return [
        [100 * int((row[mask] == labels[mask]).sum()) / int(mask.sum()) for mask in members[: task + 1]]
        for task, row in enumerate(predictions)
    ]


def pooled_curve(accuracy: Sequence[Sequence[float]], test_counts: Sequence[int]) -> list[float]:
    """After each task, the accuracy over all test images of the seen classes."""
    return [fmean(row, weights=test_counts[: len(row)]) for row in accuracy]


def summarise(accuracy: Sequence[Sequence[float]], test_counts: Sequence[int]) -> Metrics:
    curve = pooled_curve(accuracy, test_counts)
    when_learnt, at_end = [row[-1] for row in accuracy], accuracy[-1]
    drops = [then - now for then, now in zip(when_learnt[:-1], at_end[:-1], strict=True)]
    return Metrics(
        last_acc=curve[-1],
        inc_acc=fmean(curve),
        avg_acc=fmean(at_end),
        learning_acc=fmean(when_learnt),
        # Over K - 1 tasks, as in Galashov et al.'s tables; their Eq. 2 prints 1 / K.
        forgetting=fmean(drops) if drops else None,
    )


def in_distribution(split: Split, labels: np.ndarray, predictions: np.ndarray) -> InDistribution:
    """From the one row of a pretraining run, which chose among all the classes that its head knows."""
    a, b = accuracy_matrix(split, labels, np.stack([predictions, predictions]))[-1]
    return InDistribution(a=a, b=b, all=fmean([a, b], weights=count_per_task(split, labels)))


def relative_score(accuracy: float, scratch: float) -> float | None:
    """Galashov et al.'s VTAB score. It is undefined when the reference got nothing right."""
    return (accuracy - scratch) / scratch if scratch > 1e-6 else None
