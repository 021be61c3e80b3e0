from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clbench
from clbench.protocol.scenarios.base import SCENARIOS
from clbench.protocol.splits import Split
from clbench.protocol.stream import NOT_SEEN, Stream
from support.runs import write


@pytest.mark.parametrize(("name", "expected"), [("task-incremental", [3, 1]), ("class-incremental", [5, 7])])
def test_which_logits_an_image_competes_among(name, expected):
    test = type("Images", (SimpleNamespace,), {"__len__": lambda _: 2})(labels=np.array([7, 5]))
    stream = Stream(SCENARIOS[name], Split((7, 3, 5, 1), (2, 2)), test, test)
    logits, (first, last) = np.array([[0, 1, 9, 0], [9, 0, 1, 2]]), stream.tasks("current")
    assert stream.predict(last.tests[0], logits, np.array([True, True])).tolist() == expected
    assert stream.predict(first.tests[0], logits[:1, :2], np.array([True, False])).tolist() == [3, NOT_SEEN]


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.sampled_from(["current", "earlier", "all"]))
def test_each_task_is_learnt_once_and_tested_once_and_none_is_seen_early(sizes, sees):
    split = Split(tuple(range(sum(sizes))), tuple(sizes))
    tasks = SCENARIOS["class-incremental"].tasks(split, sees, None)
    assert [number for task in tasks for number in task.own] == list(range(len(sizes)))
    assert [label for task in tasks for label in task.classes] == list(range(sum(sizes)))
    assert [row[0].logits.stop for task in tasks for row in task.tests] == np.cumsum(sizes).tolist()
    for task in tasks:
        assert task.visible == (range(task.own.stop) if sees == "earlier" else task.own)


def test_an_unknown_scenario_is_refused_with_the_known_ones(lab):
    write(lab.benchmark, f'scenario = "class_incremental"\n{lab.benchmark.read_text()}')
    with pytest.raises(clbench.InputError, match="Choose from class-incremental, "):
        lab.run("ncm")
