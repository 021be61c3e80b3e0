"""The module that methods receive: images in, one feature vector per image out."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Self

from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from clbench.backbones.compute_mode import ComputeMode


def is_class_token_vit(net: nn.Module) -> bool:
    return isinstance(net, VisionTransformer) and net.cls_token is not None


class Backbone(nn.Module):
    """`net` is a timm model with no classifier, and `num_features` the width of its output."""

    def __init__(self, net: nn.Module, num_features: int) -> None:
        super().__init__()
        self.net = net
        self.num_features = num_features
        self.batchnorm_statistics_frozen = False
        self.compute_mode = ComputeMode()

    @property
    def arithmetic(self) -> ComputeMode:
        """The released name of `compute_mode`."""
        return self.compute_mode

    @property
    def is_vit(self) -> bool:
        return is_class_token_vit(self.net)

    def forward(self, images: Tensor) -> Tensor:
        return self.compute_mode.apply(self.net, images)

    def through(self, function: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        """Call a function of `net`'s parts as `forward` calls `net`: at the run's precision, and compiled."""
        return self.compute_mode.apply(function, images)

    def autocast(self) -> AbstractContextManager[Any]:
        """The run's precision, for a method that calls the parts of `net` itself."""
        return self.compute_mode.autocast()

    def reset_final_norm(self) -> bool:
        """Make the final LayerNorm a new one, as SLCA's code does. False if there is none."""
        modules = dict(self.net.named_modules())
        for name in ("fc_norm", "head.norm", "norm"):
            norm = modules.get(name)
            if isinstance(norm, nn.LayerNorm):
                norm.reset_parameters()
                norm.eps = 1e-5
                return True
        return False

    def freeze_batchnorm_statistics(self) -> None:
        """From now on BatchNorm uses its stored statistics, in training too. Gain and bias still learn."""
        self.batchnorm_statistics_frozen = True
        self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.batchnorm_statistics_frozen:
            for module in self.modules():
                if isinstance(module, _BatchNorm):
                    module.eval()
        return self
