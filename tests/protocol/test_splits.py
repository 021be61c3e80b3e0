import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clbench.errors import InputError
from clbench.protocol.registry import find_benchmark
from clbench.protocol.stream import seeded_order, task_sizes


def test_seed_1993_gives_the_published_orders():
    assert seeded_order(100, 1993)[:10] == (68, 56, 78, 8, 23, 84, 90, 65, 74, 76)
    assert seeded_order(200, 1993)[:5] == (168, 136, 51, 9, 183)


@pytest.mark.parametrize(
    ("classes", "tasks", "sizes"),
    [(196, 10, (20,) * 9 + (16,)), (345, 10, (35,) * 9 + (30,)), (6, 4, (2, 2, 1, 1)), (3, 1, (3,))],
)
def test_task_sizes(classes, tasks, sizes):
    assert task_sizes(classes, tasks) == sizes


@given(st.integers(1, 400), st.integers(1, 400), st.integers(0, 2**32 - 1))
def test_every_class_arrives_once_and_no_task_is_empty(first, second, seed):
    tasks, classes = sorted((first, second))
    split = find_benchmark("cifar100-cil-10").overridden({"tasks": tasks})[0].split(classes, seed)
    arrivals = [split.official(task) for task in split.tasks]
    assert len(arrivals) == tasks
    assert all(arrivals)
    assert sorted(label for task in arrivals for label in task) == list(range(classes))
    assert split.arrival(np.array(split.class_order)).tolist() == list(range(classes))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"tasks": "11"}, "11 tasks need at least 11 classes"),
        ({"task_sizes": "3,1,2"}, "add up to 6"),
        ({"class_order": "0,1,1,2,3"}, "different labels"),
        ({"class_order": "0,1,2,3,10"}, "from 0 to 9"),
    ],
)
def test_impossible_splits_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        find_benchmark("digits-cil-5").overridden(overrides)[0].split(10, 1993)
