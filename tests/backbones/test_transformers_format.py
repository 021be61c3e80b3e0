import copy
import json

import pytest
import torch
from safetensors.torch import save_file

from clbench.backbones.locate import locate_backbone
from clbench.backbones.transformers_format import translate_config
from clbench.errors import InputError
from support.checkpoints import transformers_features, write_transformers_folder


@pytest.mark.parametrize("model_type", ["vit", "dinov2"])
@pytest.mark.parametrize("as_bin", [False, True])
def test_features_are_the_class_token(model_type, as_bin, tmp_path):
    config, tensors = write_transformers_folder(tmp_path / "model", model_type, as_bin=as_bin)
    source = locate_backbone(str(tmp_path / "model"), download=False)
    assert (source.info.name, source.image_size, source.is_vit) == ("model/", 16, True)
    assert (source.mean, source.std) == ((0.1, 0.2, 0.3), (0.4, 0.5, 0.6))
    images = torch.randn(3, 3, 16, 16)
    backbone = copy.deepcopy(source.build(16, pretrained=True))
    torch.testing.assert_close(backbone(images), transformers_features(config, tensors, images))
    for pretrained in (True, False):
        assert source.build(24, pretrained=pretrained)(torch.rand(1, 3, 24, 24)).shape == (1, 16)


BASE = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072, "patch_size": 16}
SMALL_DINO = {
    "hidden_size": 384,
    "num_attention_heads": 6,
    "mlp_ratio": 4,
    "patch_size": 14,
    "image_size": 518,
}


@pytest.mark.parametrize(
    ("settings", "architecture"),
    [
        (BASE, "vit_base_patch16_224"),
        (BASE | {"intermediate_size": 768}, "vit_w768_d12_h12_m768_gelu_patch16_224"),
        (BASE | {"hidden_act": "relu"}, "vit_w768_d12_h12_m3072_relu_patch16_224"),
        (SMALL_DINO | {"model_type": "dinov2"}, "vit_small_patch14_dinov2"),
        (
            SMALL_DINO | {"model_type": "dinov2_with_registers", "num_register_tokens": 4},
            "vit_small_patch14_reg4_dinov2",
        ),
    ],
)
def test_standard_shapes_share_timms_architecture(settings, architecture, tmp_path):
    config = {"model_type": "vit", "num_hidden_layers": 12, "image_size": 224} | settings
    (tmp_path / "config.json").write_text(json.dumps(config))
    translation = translate_config(tmp_path / "config.json")
    assert (translation.architecture, translation.image_size) == (architecture, 224)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "swin"}, "type 'swin'"),
        ({"hidden_act": "mish"}, "mish"),
        ({"patch_size": [4, 8]}, "square"),
        ({"num_attention_heads": 5}, "unsupported setting"),
        ({"num_hidden_layers": 3}, "missing: blocks.2"),
        ({"num_hidden_layers": 1}, "unexpected: blocks.1"),
    ],
)
def test_bad_configs_are_refused(settings, message, tmp_path):
    write_transformers_folder(tmp_path, **settings)
    with pytest.raises(InputError, match=message):
        locate_backbone(str(tmp_path), download=False).build(16, pretrained=True)


def test_incomplete_folders_are_explained(tmp_path, caplog):
    def load():
        return locate_backbone(str(tmp_path), download=False).build(16, pretrained=True)

    _, tensors = write_transformers_folder(tmp_path)
    (tmp_path / "preprocessor_config.json").unlink()
    load()
    assert "assuming mean (0.5, 0.5, 0.5)" in caplog.text
    del tensors["encoder.layer.0.attention.attention.key.bias"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"missing: blocks\.0\.attn\.qkv\.bias"):
        load()
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"Found no model\.safetensors"):
        load()
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(InputError, match="JSON"):
        load()
