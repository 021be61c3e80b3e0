import pytest
import torch
from torch import nn

from clbench import InputError
from clbench.methods.lora import WithLoRA


@pytest.mark.parametrize("parts", [[], ["kv"], ["q", "v"]])
def test_merging_changes_no_output_and_only_the_chosen_rows(parts):
    torch.manual_seed(0)
    layer, tokens = WithLoRA(nn.Linear(4, 12)), torch.randn(5, 4)
    plain = layer(tokens)
    for part in parts:
        nn.init.normal_(layer.add(2, part).up)
    adapted = layer(tokens)
    layer.merge()
    torch.testing.assert_close(layer(tokens), adapted)
    changed = [bool(third.any()) for third in (adapted != plain).chunk(3, dim=1)]
    assert changed == [letter in "".join(parts) for letter in "qkv"]


def test_parts_that_are_not_neighbours_are_refused():
    with pytest.raises(InputError, match="Add one for each part"):
        WithLoRA(nn.Linear(4, 12)).add(2, "qv")
