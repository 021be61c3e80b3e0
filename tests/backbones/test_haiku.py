import copy
import pickle
from collections import namedtuple

import numpy as np
import pytest
import torch

from clbench.backbones.checkpoints import read_checkpoint
from clbench.backbones.locate import locate_backbone
from clbench.errors import InputError
from clbench.inert_pickle import as_array, load_inert
from support.checkpoints import haiku_features, haiku_resnet18

ByolState = namedtuple("ByolState", "online_params target_params online_state target_state opt_state")


class FlatMap:
    def __init__(self, mapping):
        self.mapping = mapping

    def __reduce__(self):
        return FlatMap, (self.mapping,)


def write(path, experiment_state, protocol=2):
    path.write_bytes(pickle.dumps({"experiment_state": experiment_state, "step": 1}, protocol))
    return path


def test_features_follow_same_padding_at_even_and_odd_sizes(tmp_path):
    params, state = haiku_resnet18()
    path = write(tmp_path / "w.pkl", {"online_params": params, "online_state": state}, protocol=4)
    source = locate_backbone(str(path), download=False)
    assert source.architecture == "resnet18"
    backbone = copy.deepcopy(source.build(32, pretrained=True)).eval()
    for size in (32, 40, 33):
        images = torch.randn(2, 3, size, size)
        torch.testing.assert_close(
            backbone(images), haiku_features(params, state, images), atol=1e-4, rtol=1e-4
        )


def test_all_containers_give_the_same_weights(tmp_path):
    def mapped(tree, change, wrap=dict):
        return wrap({name: wrap({k: change(v) for k, v in leaves.items()}) for name, leaves in tree.items()})

    trees = dict(zip(("online_params", "online_state"), haiku_resnet18(width=2), strict=True))
    expected = read_checkpoint(write(tmp_path / "plain.pkl", trees))
    params, state = (mapped(tree, np.copy, FlatMap) for tree in trees.values())
    per_device = {name: mapped(tree, lambda leaf: np.stack([leaf, 0 * leaf])) for name, tree in trees.items()}
    for container in (ByolState(params, {}, state, {}, None), per_device):
        torch.testing.assert_close(read_checkpoint(write(tmp_path / "w.pkl", container)), expected)


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize(("dtype", "order"), [("<f4", "C"), ("<f2", "F"), (">f8", "C")])
def test_arrays_are_decoded_without_numpys_constructors(protocol, dtype, order, tmp_path):
    array = np.arange(24).reshape(2, 3, 4).astype(dtype, order)
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(array, protocol))
    np.testing.assert_array_equal(as_array(load_inert(tmp_path / "a.pkl")), array)


def test_dills_own_way_of_writing_arrays_and_named_tuples(tmp_path):
    dill = pytest.importorskip("dill")  # installed with `datasets`
    params, state = haiku_resnet18(width=2)
    expected = read_checkpoint(write(tmp_path / "w.pkl", {"online_params": params, "online_state": state}))
    local_tuple = namedtuple("Local", "online_state online_params")
    (tmp_path / "w.pkl").write_bytes(dill.dumps({"experiment_state": local_tuple(state, params)}, protocol=2))
    torch.testing.assert_close(read_checkpoint(tmp_path / "w.pkl"), expected)


def test_other_pickles_are_refused(tmp_path):
    with pytest.raises(InputError, match="not one of BYOL"):
        read_checkpoint(write(tmp_path / "w.pkl", [1, 2]))
    objects = {"online_params": {"initial_conv": {"w": np.array([None])}}, "online_state": {}}
    with pytest.raises(InputError, match="floating-point"):
        read_checkpoint(write(tmp_path / "w.pkl", objects))
