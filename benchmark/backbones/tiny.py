"""Networks small enough for tests, for `clbench check`, and to pretrain on a laptop."""

from collections.abc import Callable

from timm.layers import ConvNormAct, SelectAdaptivePool2d
from timm.models.resnet import BasicBlock
from timm.models.vision_transformer import VisionTransformer
from torch import nn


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
