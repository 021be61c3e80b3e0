"""Find the backbone inside a training checkpoint, and tell which architecture it is."""

import logging
import re
from functools import cache
from pathlib import Path

from clbench.backbones.blueprint import Blueprint, State
from clbench.backbones.checkpoints import read_checkpoint
from clbench.backbones.loading import CLASSIFIER_KEY, register_count
from clbench.errors import InputError

# Left by DistributedDataParallel, torch.compile, clbench's own Backbone, and Lightning modules.
_WRAPPERS = ("module.", "_orig_mod.", "net.", "model.", "backbone.", "encoder.")
_MOCO_ENCODER = "base_encoder."
# What only pre-training used: the projector of MoCo v3, MAE's decoder and BEiT's token predictor.
_MOCO_PROJECTOR = re.compile(r"(head|fc)\.")
_MASKED_MODELLING = re.compile(r"decoder_(embed|pos_embed|blocks|norm|pred)\b|lm_head\.")
_SHARED_BIAS = "rel_pos_bias.relative_position_bias_table"

# Candidates by the shape of the first kernel. ViT-S/16 is absent: its tensors are the same with timm's
# 6 heads as with MoCo v3's 12.
_INFERABLE: dict[tuple[int, ...], tuple[str, ...]] = {
    (64, 3, 7, 7): ("resnet50", "resnet18", "resnet34", "resnet101", "resnet152"),
    (192, 3, 16, 16): ("vit_tiny_patch16_224",),
    (768, 3, 16, 16): ("vit_base_patch16_224", "beit_base_patch16_224"),
    (768, 3, 32, 32): ("vit_base_patch32_224",),
    (1024, 3, 16, 16): ("vit_large_patch16_224",),
    (384, 3, 14, 14): ("vit_small_patch14_dinov2", "vit_small_patch14_reg4_dinov2"),
    (768, 3, 14, 14): ("vit_base_patch14_dinov2", "vit_base_patch14_reg4_dinov2"),
    (1024, 3, 14, 14): ("vit_large_patch14_dinov2", "vit_large_patch14_reg4_dinov2"),
    (32, 3, 8, 8): ("tiny-vit",),
    (8, 3, 3, 3): ("tiny-resnet",),
}


def read_backbone(path: Path) -> State:
    state = _unwrapped(read_checkpoint(path), path)
    if any(key.startswith(_MOCO_ENCODER) for key in state):
        encoder = {k.removeprefix(_MOCO_ENCODER): v for k, v in state.items() if k.startswith(_MOCO_ENCODER)}
        state = {key: tensor for key, tensor in encoder.items() if not _MOCO_PROJECTOR.match(key)}
    if any(_MASKED_MODELLING.match(key) for key in state):
        state = {k: v for k, v in state.items() if not _MASKED_MODELLING.match(k) and k != "mask_token"}
    if _SHARED_BIAS in state:
        # BEiT is pre-trained with one table for all blocks, and fine-tuned with a copy in each.
        table = state.pop(_SHARED_BIAS)
        for key in [key for key in state if key.endswith(".attn.qkv.weight")]:
            state[key.replace("qkv.weight", "relative_position_bias_table")] = table
    return state


def _unwrapped(state: State, path: Path) -> State:
    """A training module also holds a few other tensors, such as a head or a loss's class weights."""
    for prefix in _WRAPPERS:
        inner = {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}
        if inner and len(inner) >= len(state) / 2:
            if others := sorted({key.partition(".")[0] for key in state if not key.startswith(prefix)}):
                _report_once(f"Using {prefix}* of {path}, and leaving out {', '.join(others[:5])}.")
            return _unwrapped(inner, path)
    return state


@cache
def _report_once(message: str) -> None:
    """The file is read again for every run."""
    logging.getLogger(__name__).warning("%s", message)


def pooling_options(timm_name: str, state: State) -> dict[str, str]:
    """A final norm called `norm` goes with the class token, and `fc_norm` with the mean of the patches."""
    if "cls_token" not in state or not timm_name.startswith(("vit_", "deit_", "beit")):
        return {}
    if "fc_norm.weight" in state:
        return {"global_pool": "avg"}
    return {"global_pool": "token"} if timm_name.startswith("beit") else {}


def infer_architecture(state: State, path: Path) -> str:
    """The common architecture that has exactly these weight matrices, layer scales and register tokens."""
    outline = _outline(state)
    first_kernel = next((shape for shape in outline.values() if len(shape) == 4 and shape[1] == 3), ())
    for name in _INFERABLE.get(first_kernel, ()):
        own = Blueprint(name).skeleton().state_dict()
        if (_outline(own), register_count(own)) == (outline, register_count(state)):
            return name
    raise InputError(
        f"Cannot tell the architecture of {path} from its tensors. "
        f"Give its timm name too: --backbone ARCHITECTURE={path}"
    )


def _outline(state: State) -> dict[str, tuple[int, ...]]:
    return {
        key: tuple(tensor.shape)
        for key, tensor in state.items()
        if ("gamma" in key or (key.endswith(".weight") and tensor.ndim > 1))
        and not CLASSIFIER_KEY.fullmatch(key)
    }
