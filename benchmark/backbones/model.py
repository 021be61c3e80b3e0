"""The module that methods receive: images in, one feature vector per image out."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from clbench.backbones import vit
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
    def is_vit(self) -> bool:
        return is_class_token_vit(self.net)

    def forward(self, images: Tensor) -> Tensor:
        if vit.is_plain_vit(self.net):
            return self.adapted(images)
        return self.compute_mode.apply(self.net, images)

    def adapted(
        self, images: Tensor, *, prefixes: Sequence[Tensor] = (), adapters: Sequence[nn.Module] = ()
    ) -> Tensor:
        """A ViT's features, with one of `prefixes` and one of `adapters` in each of its first blocks.

        A prefix is images x (keys, values) x length x width, and attention sees it before the tokens.
        An adapter takes each token alone, after attention, and its output is added to the MLP's.
        """
        net: Any = self.net
        with self.autocast():
            tokens = vit.input_tokens(net, images)
            tokens = vit.output_tokens(
                net, tokens, self.compute_mode.call, vit.tokens_read(net), prefixes, adapters
            )
            return net.forward_head(tokens).float()

    def input_tokens(self, images: Tensor) -> Tensor:
        """What enters a ViT's first block."""
        with self.autocast():
            return vit.input_tokens(self.net, images)

    def output_tokens(self, tokens: Tensor, read: int | None = None) -> Tensor:
        """`tokens` after a ViT's blocks and final norm. With `read`, only so many of the first."""
        with self.autocast():
            return vit.output_tokens(self.net, tokens, self.compute_mode.call, read, (), ()).float()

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
