import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clbench
from clbench.data.images import ImageSet
from clbench.protocol.scenarios import SCENARIOS
from clbench.protocol.stream import NOT_SEEN, Split, Stream, StreamData
from support.runs import write


def images_of(labels):
    return ImageSet(None, np.arange(len(labels)), np.array(labels), np.zeros((len(labels), 32), np.uint8))


@pytest.mark.parametrize(("name", "expected"), [("task-incremental", [3, 1]), ("class-incremental", [5, 7])])
def test_which_logits_an_image_competes_among(name, expected):
    data = StreamData(images_of([1, 3, 5, 7]), images_of([7, 5]), Split((7, 3, 5, 1), (2, 2)))
    stream, logits = SCENARIOS[name].stream(None, data, 0), np.array([[0, 1, 9, 0], [9, 0, 1, 2]])
    first, last = stream.parts
    assert stream.predict(last, logits, np.array([0, 1])).tolist() == expected
    assert stream.predict(first, logits[:1, :2], np.array([0])).tolist() == [3, NOT_SEEN]


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.sampled_from(["current", "earlier", "all"]))
def test_each_task_is_learnt_once_and_tested_once_and_none_is_seen_early(sizes, sees):
    classes = list(range(sum(sizes)))
    data = StreamData(images_of(classes), images_of(classes), Split(tuple(classes), tuple(sizes)))
    lessons = SCENARIOS["class-incremental"].stream(None, data, 0).lessons(sees)
    assert [label for lesson in lessons for label in lesson.part.classes] == classes
    assert [part.tests[0].logits.stop for lesson in lessons for part in lesson.tested_as] == np.cumsum(
        sizes
    ).tolist()
    for lesson in lessons:
        own = lesson.part.classes
        assert lesson.rows.tolist() == list(range(own.stop) if sees == "earlier" else own)


@given(st.permutations(range(12)), st.lists(st.integers(1, 11), min_size=1, max_size=4, unique=True))
def test_a_class_arrives_with_its_first_image_however_the_rows_are_ordered(rows, cuts):
    train, parts = images_of(np.arange(12) // 3), np.split(np.array(rows), sorted(cuts))
    stream = Stream.of(StreamData(train, train, Split((2, 0, 3, 1), (4,))), [(0, part) for part in parts])
    assert np.array(stream.class_order)[stream.targets].tolist() == train.labels.tolist()
    for count, part in enumerate(stream.parts, 1):
        assert set(stream.class_order[: part.classes.stop]) == set(
            train.labels[np.concatenate(parts[:count])]
        )


def test_an_unknown_scenario_is_refused_with_the_known_ones(lab):
    write(lab.benchmark, f'scenario = "class_incremental"\n{lab.benchmark.read_text()}')
    with pytest.raises(clbench.InputError, match="Choose from class-incremental, "):
        lab.run("ncm")
