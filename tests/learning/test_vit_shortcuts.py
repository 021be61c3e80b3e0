"""A ViT's last block computes only the tokens that are read, wherever that is exact."""

from collections import Counter

import pytest
import torch
from timm.layers import Attention
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from clbench.backbones.model import Backbone
from clbench.learning.meter import Meter
from clbench.methods.lora import lora_layers
from clbench.methods.sd_lora import SDLoRA
from support.runs import final_state

WIDTH, HIDDEN, TOKENS = 16, 64, 17


def backbone_of(**options):
    torch.manual_seed(0)
    net = VisionTransformer(16, 4, num_classes=0, embed_dim=WIDTH, depth=2, num_heads=2, **options)
    for parameter in net.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return Backbone(net, WIDTH)


def assert_as_timm(backbone):
    """Returns the FLOPs that an image saves."""
    images, outcomes = torch.randn(3, 3, 16, 16), []
    for network in (backbone.net, backbone):
        meter = Meter()
        with meter.watching():
            features = network(images)
        gradients = torch.autograd.grad(features.sin().sum(), list(backbone.parameters()), allow_unused=True)
        outcomes.append((meter.counts.flops / 3, features, gradients))
    torch.testing.assert_close(outcomes[1][1:], outcomes[0][1:], atol=2e-5, rtol=1e-4)
    return outcomes[0][0] - outcomes[1][0]


@pytest.mark.parametrize(
    "options", [{}, {"init_values": 0.5}, {"qk_norm": True}, {"pre_norm": True}], ids=str
)
def test_it_gives_timms_features_and_gradients_for_less(options):
    of_a_token = 2 * (2 * WIDTH * HIDDEN + WIDTH**2 + 2 * TOKENS * WIDTH)
    assert assert_as_timm(backbone_of(**options)) == (TOKENS - 1) * of_a_token


def test_also_under_a_lora():
    backbone = backbone_of()
    for layer in lora_layers(backbone):
        nn.init.normal_(layer.add(2).up)
    assert assert_as_timm(backbone) > 0


class Mixing(nn.Module):
    def forward(self, tokens):
        return tokens.mean(dim=1, keepdim=True).expand_as(tokens)


def mix(_module, _inputs, output):
    return Mixing()(output)


CHANGES = {
    "a hook on the block": lambda net, _: net.blocks[-1].register_forward_hook(mix),
    "a hook on all blocks": lambda net, _: net.blocks.register_forward_hook(mix),
    "a hook in the MLP": lambda net, _: net.blocks[-1].mlp.fc1.register_forward_hook(mix),
    "a hook on the projection": lambda net, _: net.blocks[-1].attn.proj.register_forward_hook(mix),
    "a hook on the final norm": lambda net, _: net.norm.register_forward_hook(mix),
    "another MLP": lambda net, _: setattr(net.blocks[-1], "mlp", Mixing()),
    "another forward": lambda net, _: setattr(net.blocks[-1].attn, "forward", lambda x, **_: Mixing()(x)),
    "a patched class": lambda _, patch: patch.setattr(Attention, "forward", lambda _, x, **__: Mixing()(x)),
    "mean pooling": lambda net, _: setattr(net, "global_pool", "avg"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_whatever_could_read_the_other_tokens_gets_them_all(change, monkeypatch):
    backbone = backbone_of()
    CHANGES[change](backbone.net, monkeypatch)
    assert assert_as_timm(backbone) == 0


class Casts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.of = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._to_copy.default:
            self.of[args[0].data_ptr()] += 1
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("method", ["sd-lora", "l2p", "ease"])
def test_frozen_weights_are_cast_once_for_all_steps(lab, method):
    run = lab.start(method, backbone="tiny-vit")
    run.method.backbone.compute_mode.dtype = torch.bfloat16
    weight = run.method.backbone.net.blocks[0].mlp.fc1.weight
    with Casts() as casts:
        run.learn(0)
    assert run.meter.counts.steps == 8
    # EASE casts them again for its pass over the task.
    assert 1 <= casts.of[weight.data_ptr()] <= (3 if method == "ease" else 1)
    assert run.method.backbone.net.blocks[0].mlp.fc1.weight is weight


def test_casting_once_changes_no_bit(lab, monkeypatch):
    options = {"backbone": "tiny-vit", "precision": "bf16", "keep_checkpoints": True, "snapshot_steps": 3}
    once = lab.run("sd-lora", **options)
    monkeypatch.setattr(SDLoRA, "keeps_frozen_weights", False)
    always = lab.run("sd-lora", out=lab.folder / "always", **options)
    torch.testing.assert_close(final_state(once), final_state(always), atol=0, rtol=0)


def test_a_function_called_through_the_backbone_has_its_precision_and_gives_float32():
    backbone = Backbone(nn.Linear(4, 3), 3)
    backbone.compute_mode.dtype, images = torch.bfloat16, torch.randn(2, 4)
    with torch.autocast("cpu", torch.bfloat16):
        expected = backbone.net(images).float()
    torch.testing.assert_close(backbone.through(backbone.net, images), expected, rtol=0, atol=0)
