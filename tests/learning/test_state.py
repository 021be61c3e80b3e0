import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from clbench import LinearHead, RunError
from clbench.learning.state import StateError, capture, digest, load_tree, restore, save_tree, state_bytes

CPU = torch.device("cpu")
leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
trees = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.integers() | st.text(), inner)
    ),
    max_leaves=8,
)


@given(trees)
def test_plain_data_survives_the_disk(tmp_path_factory, tree):
    path = tmp_path_factory.getbasetemp() / "tree.safetensors"
    save_tree(path, tree)
    assert load_tree(path) == tree


def test_views_empty_and_shared_tensors_survive_the_disk(tmp_path):
    base = torch.arange(6.0).view(2, 3)
    tree = [base, base, base.T, base[0], torch.empty(0, 4), torch.tensor(True)]
    save_tree(tmp_path / "tree", tree)
    torch.testing.assert_close(load_tree(tmp_path / "tree"), tree, rtol=0, atol=0)


def test_objects_are_refused_rather_than_pickled(tmp_path):
    with pytest.raises(RunError, match="holds a range"):
        save_tree(tmp_path / "tree", {"classes": range(3)})


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.prompts = LinearHead(4), nn.ParameterList()
        self.register_buffer("means", None)


def test_restoring_grows_tensors_in_place(tmp_path):
    grown, fresh = Growing(), Growing()
    grown.head.grow(3)
    grown.head.grow(1)
    grown.prompts.append(nn.Parameter(torch.ones(2), requires_grad=False))
    grown.means = torch.ones(5)
    grown.register_buffer("counts", torch.arange(3))
    save_tree(tmp_path / "state", capture(grown))
    weight = fresh.head.weight

    restore(fresh, load_tree(tmp_path / "state"), CPU)

    assert digest(capture(fresh)) == digest(capture(grown))
    assert fresh.head.weight is weight


def test_a_module_added_later_is_explained():
    grown = Growing()
    grown.teacher = nn.Linear(1, 1)
    with pytest.raises(StateError, match=r"'teacher\.weight'.*__init__"):
        restore(Growing(), capture(grown), CPU)


def test_shared_weights_count_once():
    layer = nn.Linear(10, 10, bias=False)
    assert state_bytes(nn.Sequential(layer, layer)) == 400
