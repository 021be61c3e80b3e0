"""Google's ViT checkpoints (`.npz`, from Flax) under timm's names."""

import re

from torch import Tensor

from clbench.backbones.blueprint import State
from clbench.backbones.renaming import fuse_attention, renamed

_RENAMED = (
    (r"^cls$", "cls_token"),
    (r"^embedding/", "patch_embed.proj/"),
    (r"^Transformer/posembed_input/pos_embedding$", "pos_embed"),
    (r"^Transformer/encoder_norm/", "norm/"),
    (r"^Transformer/encoderblock_(\d+)/", r"blocks.\1."),
    (r"LayerNorm_0/", "norm1/"),
    (r"LayerNorm_2/", "norm2/"),
    (r"MultiHeadDotProductAttention_1/out/", "attn.proj/"),
    (r"MultiHeadDotProductAttention_1/", "attn."),
    (r"MlpBlock_3/Dense_0/", "mlp.fc1/"),
    (r"MlpBlock_3/Dense_1/", "mlp.fc2/"),
    (r"/(kernel|scale)$", ".weight"),
    (r"/bias$", ".bias"),
)


def is_flax_vit(arrays: State) -> bool:
    return any(key.endswith("embedding/kernel") for key in arrays)


def from_flax_vit(arrays: State) -> State:
    state = {}
    for key, array in arrays.items():
        key = re.sub(r"^(opt/target|params)/", "", key)
        if not key.startswith(("head/", "pre_logits/")):
            state[renamed(key, _RENAMED)] = _reshaped(key, array)
    return fuse_attention(state)


def _reshaped(key: str, array: Tensor) -> Tensor:
    """Flax puts inputs first, and gives attention heads an axis of their own."""
    if key.endswith("/bias"):
        return array.flatten()
    if key == "embedding/kernel":
        return array.permute(3, 2, 0, 1)
    if key.endswith("/out/kernel"):
        return array.flatten(0, 1).T
    return array.flatten(1).T if key.endswith("/kernel") else array
