"""Read a checkpoint file into tensors by name. No format may run code."""

import pickle
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from safetensors.torch import load_file

from clbench.backbones.blueprint import State
from clbench.backbones.flax import from_flax_vit, is_flax_vit
from clbench.backbones.haiku import read_haiku
from clbench.errors import InputError
from clbench.inert_pickle import Record

Format = Literal["safetensors", "PyTorch", "npz", "Haiku"]

_OLD_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_CONTAINER_KEYS = ("state_dict", "model", "model_state_dict")


def checkpoint_format(path: Path) -> Format:
    """Told by content, because suffixes mislead: MoCo's `.pth.tar` is no tar archive."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
        if start.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                return "npz" if all(name.endswith(".npy") for name in archive.namelist()) else "PyTorch"
    except (OSError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read {path} ({error}). If it is incomplete, fetch it again.") from error
    if start[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if start.startswith(pickle.PROTO):
        return "PyTorch" if _OLD_TORCH_MAGIC in start else "Haiku"
    raise InputError(
        f"{path} is not a safetensors, PyTorch, npz or Haiku checkpoint: it starts with {start[:24]!r}. "
        "It may be a web page or a Git LFS pointer saved in place of the weights; fetch it again."
    )


def read_checkpoint(path: Path) -> State:
    kind = checkpoint_format(path)
    try:
        return _READERS[kind](path)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # damaged files make the parsers raise nearly anything
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"Cannot read {path} as a {kind} checkpoint ({reason}). If it is damaged, fetch it again."
        ) from error


def _read_torch(path: Path) -> State:
    # Training checkpoints carry extras, such as argparse's namespace. Inert stand-ins take their place.
    modern = zipfile.is_zipfile(path)
    extras = torch.serialization.get_unsafe_globals_in_checkpoint(path) if modern else []
    try:
        with torch.serialization.safe_globals([(Record, name) for name in extras]):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=modern)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} holds more than tensors and plain data, and loading that could run code. If you trust "
            "the file, load it yourself and save only the weights: torch.save(model.state_dict(), 'w.pth')."
        ) from error
    return _tensors_in(content, path)


def _tensors_in(content: Any, path: Path) -> State:
    if not isinstance(content, Mapping):
        raise InputError(f"{path} holds an object, not weights. Save `model.state_dict()` instead.")
    if content and all(isinstance(value, torch.Tensor) for value in content.values()):
        return {str(key): value for key, value in content.items()}
    for key in _CONTAINER_KEYS:
        if key in content:
            return _tensors_in(content[key], path)
    raise InputError(
        f"Found no weights in {path}, whose keys are {list(content)[:8]}. "
        f"Save the tensors at the top level, or under one of: {', '.join(_CONTAINER_KEYS)}."
    )


def _read_npz(path: Path) -> State:
    with np.load(path, allow_pickle=False) as arrays:
        state = {key: torch.from_numpy(arrays[key]) for key in arrays}
    return from_flax_vit(state) if is_flax_vit(state) else state


_READERS: Mapping[Format, Callable[[Path], State]] = {
    "safetensors": load_file,
    "PyTorch": _read_torch,
    "npz": _read_npz,
    "Haiku": read_haiku,
}
