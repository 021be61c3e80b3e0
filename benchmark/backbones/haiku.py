"""DeepMind's ResNets (BYOL, ReLICv2, SemPPL): Haiku trees in dill pickles, under timm's names."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from clbench.backbones.blueprint import State
from clbench.backbones.renaming import renamed
from clbench.errors import InputError
from clbench.inert_pickle import Record, as_array, as_mapping, load_inert

# BYOL's named tuple is pickled without its field names. From byol_experiment.py in deepmind-research.
_BYOL_FIELDS = ("online_params", "target_params", "online_state", "target_state", "opt_state")
_DROPPED = re.compile(r"projector|predictor|classifier|logits|_ema/(hidden|counter)$")
_RENAMED = (
    (r"^.*?(initial_|block_group_)", r"\1"),
    (r"/~/", "/"),
    (r"^initial_conv(_1)?/", "conv1/"),
    (r"^initial_batchnorm(_1)?/", "bn1/"),
    (r"^block_group_(\d+)/block_(\d+)/", lambda match: f"layer{int(match[1]) + 1}.{match[2]}."),
    (r"\.conv_(\d)/", lambda match: f".conv{int(match[1]) + 1}/"),
    (r"\.batchnorm_(\d)/", lambda match: f".bn{int(match[1]) + 1}/"),
    (r"\.shortcut_conv/", ".downsample.0/"),
    (r"\.shortcut_batchnorm/", ".downsample.1/"),
    (r"/(w|scale)$", ".weight"),
    (r"/offset$", ".bias"),
    (r"/(mean|var)_ema/average$", r".running_\1"),
)


def read_haiku(path: Path) -> State:
    """The online network of a checkpoint, without its projector, predictor and classifier."""
    saved = as_mapping(load_inert(path)).get("experiment_state")
    if isinstance(saved, Record) and not saved.fields and len(saved.args) == len(_BYOL_FIELDS):
        saved = dict(zip(_BYOL_FIELDS, saved.args, strict=True))
    trees = as_mapping(saved)
    if "online_params" not in trees or "online_state" not in trees:
        raise InputError(
            f"{path} is a pickle, but not one of BYOL, ReLICv2 or SemPPL: it has no experiment_state with "
            "online_params and online_state. Save other weights with torch.save or as safetensors."
        )
    leaves = _leaves(trees["online_params"]) | _leaves(trees["online_state"])
    # ReLICv2 and SemPPL keep one copy of every array per device.
    per_device = any(tensor.ndim == 5 for key, tensor in leaves.items() if key.endswith("/w"))
    return {
        renamed(key, _RENAMED): _reshaped(key, tensor[0] if per_device else tensor)
        for key, tensor in leaves.items()
    }


def _leaves(tree: Any) -> State:
    return {
        f"{module}/{name}": torch.from_numpy(as_array(array).astype("float32"))
        for module, arrays in as_mapping(tree).items()
        for name, array in as_mapping(arrays).items()
        if not _DROPPED.search(f"{module}/{name}")
    }


def _reshaped(key: str, tensor: Tensor) -> Tensor:
    return tensor.permute(3, 2, 0, 1) if key.endswith("/w") and tensor.ndim == 4 else tensor.flatten()
