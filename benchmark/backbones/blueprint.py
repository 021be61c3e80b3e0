"""How to construct a network, and put weights into it that fit exactly."""

import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any, Self
from unittest.mock import patch

import timm
import torch
from timm.layers import Conv2dSame, ConvNormAct, DropPath, LayerNorm, SelectAdaptivePool2d, SwiGLUPacked
from timm.layers.pool2d_same import MaxPool2dSame
from timm.models import PretrainedCfg, get_pretrained_cfg
from timm.models.resnet import BasicBlock
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from clbench.backbones.model import is_class_token_vit
from clbench.errors import InputError

State = dict[str, Tensor]
Adapter = Callable[[State, nn.Module], State]

_LAYERS: dict[str, Any] = {"LayerNorm": LayerNorm, "SwiGLUPacked": SwiGLUPacked}

# timm declares only a classifier's last layer, and only under its own name.
CLASSIFIER_KEY = re.compile(r"(head|head_dist|fc|classifier|AuxLogits)\..*")
_PATCH_KERNEL = "patch_embed.proj.weight"


def tiny_vit(image_size: int) -> nn.Module:
    # With timm's default init, an untrained class token hardly depends on the image.
    return VisionTransformer(
        image_size, 8, num_classes=0, embed_dim=32, depth=5, num_heads=2, mlp_ratio=2, weight_init="moco"
    )


def tiny_resnet(image_size: int) -> nn.Module:
    """Two strides only, so that BatchNorm sees several values even in a batch of one 16 px image."""
    net = nn.Sequential(
        ConvNormAct(3, 8, 3, stride=2),
        BasicBlock(8, 8),
        ConvNormAct(8, 32, 3, stride=2),
        SelectAdaptivePool2d(pool_type="avg", flatten=True),
    )
    for module in net.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
    return net


def small_resnet(image_size: int) -> nn.Module:
    """For images of 32 px, of which ImageNet's stem would throw most away."""

    def halving(inputs: int, outputs: int) -> nn.Module:
        shortcut = ConvNormAct(inputs, outputs, 1, stride=2, apply_act=False)
        return BasicBlock(inputs, outputs, stride=2, downsample=shortcut)

    return nn.Sequential(
        ConvNormAct(3, 16, 3),
        halving(16, 32),
        halving(32, 64),
        halving(64, 128),
        SelectAdaptivePool2d(pool_type="avg", flatten=True),
    )


TINY_NETWORKS: dict[str, Callable[[int], nn.Module]] = {
    "tiny-vit": tiny_vit,
    "tiny-resnet": tiny_resnet,
    "small-resnet": small_resnet,
}
TINY_IMAGE_SIZE = 32


@dataclass(frozen=True)
class Blueprint:
    timm_name: str
    options: Mapping[str, Any] = field(default_factory=dict)
    """Arguments of `timm.create_model`."""
    same_padding: bool = False
    """Pad as TensorFlow's SAME does."""

    def as_plain(self) -> dict[str, Any]:
        """For a saved model. A layer among the options goes by its name in `timm.layers`."""
        options = dict(self.options)
        for key, value in self.options.items():
            if value in _LAYERS.values() or isinstance(value, partial):
                names = {layer: name for name, layer in _LAYERS.items()}
                layer, keywords = (value, {}) if value in names else (value.func, value.keywords)
                options[key] = {"layer": names[layer], "keywords": keywords}
        return {"timm_name": self.timm_name, "options": options, "same_padding": self.same_padding}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Self:
        options = {
            key: partial(_LAYERS[value["layer"]], **value["keywords"]) if isinstance(value, dict) else value
            for key, value in plain["options"].items()
        }
        return cls(plain["timm_name"], options, plain["same_padding"])

    @property
    def architecture(self) -> str:
        # The plain DeiT models are ViTs under another name.
        return re.sub(r"^deit_(tiny|small|base)_patch", r"vit_\1_patch", self.timm_name.partition(".")[0])

    @property
    def config(self) -> PretrainedCfg:
        if self.timm_name in TINY_NETWORKS:
            return PretrainedCfg(input_size=(3, TINY_IMAGE_SIZE, TINY_IMAGE_SIZE))
        return get_pretrained_cfg(self.timm_name) or PretrainedCfg()

    @property
    def image_size(self) -> int:
        # DINOv2 is published at 518 px, but mostly trained and always evaluated at 224.
        return 224 if "dinov2" in self.timm_name else self.config.input_size[-1]

    @property
    def is_vit(self) -> bool:
        if self.timm_name not in TINY_NETWORKS:
            family = sys.modules[timm.model_entrypoint(self.architecture).__module__]
            if not hasattr(family, "VisionTransformer"):
                return False
        return is_class_token_vit(self.skeleton())

    def skeleton(self) -> nn.Module:
        """The network with shapes but no numbers, which costs neither time nor random draws."""
        with torch.device("meta"):
            return self.create(self.image_size)[0]

    def create(self, image_size: int) -> tuple[nn.Module, Adapter | None]:
        """A network with no classifier and no dropout, and timm's function that fits weights to it."""
        if self.timm_name in TINY_NETWORKS:
            return TINY_NETWORKS[self.timm_name](image_size), None
        options = dict(self.options)
        if self.config.fixed_input_size:
            options["img_size"] = image_size
        # Without a classifier timm's loader forgives missing keys. So we load the weights ourselves, and take
        # from it only the model's filter, which renames old keys and resamples position embeddings.
        with patch("timm.models._builder.load_pretrained") as timm_loader:
            net = timm.create_model(self.timm_name, pretrained=True, num_classes=0, **options)
        _remove_dropout(net)
        if self.same_padding:
            _pad_like_tensorflow(net)
        adapt = timm_loader.call_args.kwargs.get("filter_fn")
        if adapt and len(signature(adapt).parameters) == 1:  # timm's older filters do not take the model
            return net, lambda state, _net: adapt(state)
        return net, adapt


def _remove_dropout(net: nn.Module) -> None:
    """Some timm architectures switch it on by default, and not all accept arguments to switch it off."""
    for module in net.modules():
        if isinstance(module, nn.Dropout | nn.Dropout2d):
            module.p = 0.0
        elif isinstance(module, DropPath):
            module.drop_prob = 0.0
        elif isinstance(vars(module).get("drop_rate"), float):
            vars(module)["drop_rate"] = 0.0


def _pad_like_tensorflow(net: nn.Module) -> None:
    """With stride 2, SAME pads even sizes unevenly and odd ones evenly, so it must follow each input."""
    for name, old in list(net.named_modules()):
        if isinstance(old, nn.MaxPool2d):
            net.set_submodule(name, MaxPool2dSame(old.kernel_size, old.stride))
        elif isinstance(old, nn.Conv2d) and old.stride != (1, 1) and old.kernel_size != (1, 1):
            sizes = (old.in_channels, old.out_channels, old.kernel_size[0], old.stride[0])
            net.set_submodule(name, Conv2dSame(*sizes, groups=old.groups, bias=old.bias is not None))


def load_strictly(net: nn.Module, state: State, adapt: Adapter | None, path: Path, architecture: str) -> None:
    """Only a classifier may be left over, and only BatchNorm's unused batch counter may be absent."""
    # timm would resample the kernel to another patch size, and so hide a wrong architecture.
    kernel, own_kernel = state.get(_PATCH_KERNEL), dict(net.named_parameters()).get(_PATCH_KERNEL)
    if kernel is not None and own_kernel is not None and kernel.numel() != own_kernel.numel():
        shapes = f"{_PATCH_KERNEL} is {tuple(kernel.shape)}, not {tuple(own_kernel.shape)}"
        raise _misfit(path, architecture, [shapes])
    if "cls_token" in state and (count := register_count(state)) != register_count(net.state_dict()):
        hint = "In timm's names, reg4 stands for four, as in vit_small_patch14_reg4_dinov2"
        raise _misfit(path, architecture, [f"The file has {count} register tokens. {hint}."])
    try:
        state = adapt(state, net) if adapt else state
    except (AssertionError, AttributeError, LookupError, RuntimeError, ValueError) as error:
        raise _misfit(path, architecture, [f"timm could not adapt it: {error}"]) from error
    wanted = net.state_dict()
    declared = getattr(net, "pretrained_cfg", {}).get("classifier") or ()
    classifiers = tuple(f"{name}." for name in ([declared] if isinstance(declared, str) else declared))
    faults = {
        "missing": [key for key in wanted if key not in state and not key.endswith("num_batches_tracked")],
        "unexpected": [
            key
            for key in state
            if key not in wanted and not key.startswith(classifiers) and not CLASSIFIER_KEY.fullmatch(key)
        ],
        "of another shape": [
            f"{key} is {tuple(state[key].shape)}, not {tuple(tensor.shape)}"
            for key, tensor in wanted.items()
            if key in state and state[key].shape != tensor.shape
        ],
    }
    if problems := [_summary(kind, keys) for kind, keys in faults.items() if keys]:
        raise _misfit(path, architecture, problems)
    net.load_state_dict({key: state.get(key, tensor) for key, tensor in wanted.items()})


def register_count(state: State) -> int:
    """Under timm's name for them, or DINOv2's and DINOv3's own."""
    tokens = (state[key] for key in ("reg_token", "register_tokens", "storage_tokens") if key in state)
    return next((tensor.shape[1] for tensor in tokens if tensor.ndim == 3), 0)


def _summary(kind: str, keys: list[str]) -> str:
    return f"{len(keys)} {kind}: {'; '.join(keys[:3])}{'; ...' if len(keys) > 3 else ''}"


def _misfit(path: Path, architecture: str, problems: list[str]) -> InputError:
    lines = "".join(f"\n  {problem}" for problem in problems)
    return InputError(
        f"The weights in {path} do not fit {architecture}:{lines}\n"
        "Name the architecture that they were trained with: --backbone ARCHITECTURE=FILE."
    )
