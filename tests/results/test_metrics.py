import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score

from clbench.protocol.stream import Split
from clbench.results.metrics import accuracy_matrix, count_per_task, relative_score, summarise


def test_a_first_task_at_90_then_70_is_forgetting_20():
    metrics = summarise([[90], [70, 80]], [10, 10])
    assert (metrics.forgetting, metrics.learning_acc, metrics.avg_acc, metrics.inc_acc) == (20, 85, 75, 82.5)


def test_pooled_and_per_task_accuracy_differ_on_unequal_test_sets():
    metrics = summarise([[100], [100, 0]], [30, 10])
    assert (metrics.last_acc, metrics.avg_acc) == (75, 50)


def test_one_task_has_no_forgetting():
    assert summarise([[60]], [5]).forgetting is None


def test_forgetting_matches_table_3_of_galashov_et_al():
    # Their row has learning accuracy 87.93, average accuracy 75.57 and forgetting 13.73, over 10 tasks.
    earlier = (75.57 * 10 - 87.93) / 9
    metrics = summarise([[earlier] * task + [87.93] for task in range(10)], [1000] * 10)
    assert (metrics.avg_acc, metrics.forgetting) == pytest.approx((75.57, 13.73), abs=0.005)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.integers(0, 10_000))
def test_pooled_accuracies_agree_with_scikit_learn(sizes, seed):
    random, classes = np.random.default_rng(seed), sum(sizes)
    split = Split(tuple(random.permutation(classes).tolist()), tuple(sizes))
    labels = np.repeat(np.arange(classes), random.integers(1, 6, classes))
    predictions = random.integers(0, classes, (len(sizes), len(labels)))
    seen = [np.isin(labels, split.class_order[: task.stop]) for task in split.tasks]
    curve = [
        100 * accuracy_score(labels[mask], row[mask]) for mask, row in zip(seen, predictions, strict=True)
    ]

    task_of = split.task_of(labels)
    metrics = summarise(accuracy_matrix(task_of, labels, predictions), count_per_task(task_of, len(sizes)))
    assert (metrics.last_acc, metrics.inc_acc) == pytest.approx((curve[-1], np.mean(curve)))


def test_relative_score():
    assert (relative_score(30, 20), relative_score(10, 20), relative_score(10, 0)) == (0.5, -0.5, None)
