import copy

import pytest
import torch
from torch import nn

from clbench.backbones.locate import locate_backbone
from clbench.errors import InputError


def build(name, size=16, pretrained=True):
    return locate_backbone(name, download=False).build(size, pretrained=pretrained)


def flat(module):
    return nn.utils.parameters_to_vector(module.parameters())


@pytest.mark.parametrize("name", ["tiny-vit", "tiny-resnet", "test_resnet.random"])
def test_fixed_random_weights_ignore_and_keep_the_global_generator(name):
    torch.manual_seed(1)
    before = torch.get_rng_state()
    source = locate_backbone(name, download=False)
    assert source.is_vit == (name == "tiny-vit")
    first = source.build(16, pretrained=True)
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(2)
    assert torch.equal(flat(first), flat(build(name)))


def test_scratch_weights_follow_the_global_generator():
    def scratch(seed):
        torch.manual_seed(seed)
        return flat(build("tiny-vit", pretrained=False))

    assert torch.equal(scratch(1), scratch(1))
    assert not torch.equal(scratch(1), scratch(2))


def test_width_is_that_of_the_output():
    backbone = build("mobilenetv3_small_050.random", 32)
    assert backbone(torch.rand(2, 3, 32, 32)).shape == (2, backbone.num_features)
    assert backbone.num_features != backbone.net.num_features


@pytest.mark.parametrize(
    ("name", "is_vit"),
    [
        ("vit_base_patch16_224", True),
        ("deit_base_patch16_224", True),
        ("vit_base_patch16_gap_224", False),
        ("beit_base_patch16_224", False),
        ("resnet50", False),
    ],
)
def test_only_class_token_vits_count_as_vits(name, is_vit):
    assert locate_backbone(f"{name}.random", download=False).is_vit == is_vit


def test_deit_shares_the_vit_reference_and_dinov2_defaults_to_224():
    assert (
        locate_backbone("deit_base_patch16_224.random", download=False).architecture == "vit_base_patch16_224"
    )
    assert locate_backbone("vit_small_patch14_dinov2.random", download=False).image_size == 224


def test_dropout_is_off_even_where_timm_turns_it_on():
    backbone = build("nest_tiny.random", 64)  # its default drop_path_rate is 0.5
    images = torch.rand(2, 3, 64, 64)
    assert backbone.training
    assert torch.equal(backbone(images), backbone(images))


def test_final_norm_becomes_a_new_layer_norm():
    backbone = build("tiny-vit")
    backbone.net.norm.weight += 1
    backbone.net.norm.bias += 1
    assert backbone.reset_final_norm()
    small_values = 1e-3 * torch.randn(4, 32)  # small enough for epsilon to matter
    torch.testing.assert_close(backbone.net.norm(small_values), nn.LayerNorm(32)(small_values))
    assert not build("tiny-resnet").reset_final_norm()


@pytest.mark.parametrize("frozen", [True, False])
def test_frozen_statistics_survive_train_and_deepcopy(frozen):
    original = build("tiny-resnet")
    if frozen:
        original.freeze_batchnorm_statistics()
    backbone = nn.Sequential(copy.deepcopy(original)).eval().train()
    with torch.enable_grad():
        backbone(torch.rand(1, 3, 16, 16)).square().sum().backward()
    norms = [module for module in backbone.modules() if isinstance(module, nn.BatchNorm2d)]
    assert len(norms) == 4
    for norm in norms:
        assert bool(norm.running_mean.any()) != frozen
        assert norm.weight.grad.any()


@pytest.mark.parametrize(
    ("name", "size", "advice"),
    [
        ("tiny-vit", 20, "image_size=16 or image_size=24"),
        ("tiny-vit", 4, "image_size=8"),
        ("tiny-vit", 0, "image_size=32"),
        ("densenet121.random", 8, "image_size=224"),
    ],
)
def test_unsuitable_sizes_get_the_fix(name, size, advice):
    with pytest.raises(InputError, match=advice):
        build(name, size)
