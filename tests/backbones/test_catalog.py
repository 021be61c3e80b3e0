import subprocess
import sys

import pytest
import timm

from clbench.backbones.catalog import BACKBONES, describe_backbone
from clbench.errors import InputError

NAMES = [
    ("vit-b16-in21k", "vit_base_patch16_224.augreg_in21k", "supervised"),
    ("vit_base_patch16_224_in21k", "vit_base_patch16_224.augreg_in21k", "supervised"),
    ("resnet50", "resnet50.a1_in1k", "supervised"),
    ("timm/resnet18.a1_in1k", "resnet18.a1_in1k", "supervised"),
    ("vit_base_patch16_224.dino", "vit_base_patch16_224.dino", "self-supervised"),
    ("vit_small_patch14_dinov2", "vit_small_patch14_dinov2.lvd142m", "self-supervised"),
    ("hiera_tiny_224.mae_in1k_ft_in1k", "hiera_tiny_224.mae_in1k_ft_in1k", "supervised"),
    ("vit_base_patch16_clip_224.laion2b", "vit_base_patch16_clip_224.laion2b", "unknown"),
    ("resnet50.random", "resnet50.random", "random"),
    ("tiny-vit.random", "tiny-vit", "random"),
    ("google/vit-base-patch16-224", "google/vit-base-patch16-224", "supervised"),
    ("facebook/dinov2-base", "facebook/dinov2-base", "self-supervised"),
    ("some/where/weights.pth", "weights.pth", "unknown"),
    ("some/where/resnet50", "./resnet50", "unknown"),
    ("some/where/resnet50/", "resnet50/", "unknown"),
    ("logs/epoch=3.ckpt", "./epoch=3.ckpt", "unknown"),
    ("resnet50=some/where/w.pth", "resnet50=w.pth", "unknown"),
    ("vit-b16-mae=w.pth", "vit_base_patch16_224.mae=w.pth", "self-supervised"),
    ("resnet50-byol=~/w.pkl", "resnet50-byol=w.pkl", "self-supervised"),
    ("downloads/vit-b-300ep.pth.tar", "vit-b16-mocov3=vit-b-300ep.pth.tar", "self-supervised"),
]


@pytest.mark.parametrize(("given", "canonical", "pretraining"), NAMES)
def test_names_have_one_canonical_form(given, canonical, pretraining):
    for name in (given, canonical):
        info = describe_backbone(name)
        assert (info.name, info.pretraining) == (canonical, pretraining)


def test_catalog_names_real_timm_models():
    for short_name, info in BACKBONES.items():
        assert describe_backbone(short_name) == describe_backbone(info.name) == info
        if info.origin == "timm":
            assert info.timm_name in timm.list_pretrained()
        elif info.origin in ("url", "manual"):
            assert timm.is_model(info.timm_name)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("resnet50-boyl", "resnet50-byol"),
        ("resnet18.a1_in1", "resnet18.a1_in1k"),
        ("resnet5O=w.pth", "resnet50"),
        ("resnet50=", "resnet50=weights.pth"),
        ("", "clbench list backbones"),
        ("x" * 300, "clbench list backbones"),
    ],
    ids=lambda value: value[:20],
)
def test_wrong_names_get_advice(name, advice):
    with pytest.raises(InputError, match=advice):
        describe_backbone(name)


def test_short_names_need_no_heavy_library():
    code = (
        "import sys; from clbench.backbones.catalog import *; list(map(describe_backbone, BACKBONES));"
        "print({'torch', 'timm', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
