"""How to construct a network, before any weights are involved."""

import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from inspect import signature
from typing import Any, Self
from unittest.mock import patch

import timm
import torch
from timm.layers import Conv2dSame, DropPath, LayerNorm, SwiGLUPacked
from timm.layers.pool2d_same import MaxPool2dSame
from timm.models import PretrainedCfg, get_pretrained_cfg
from torch import Tensor, nn

from clbench.backbones.model import is_class_token_vit
from clbench.backbones.tiny import TINY_IMAGE_SIZE, TINY_NETWORKS

State = dict[str, Tensor]
Adapter = Callable[[State, nn.Module], State]

_LAYERS: dict[str, Any] = {"LayerNorm": LayerNorm, "SwiGLUPacked": SwiGLUPacked}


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
