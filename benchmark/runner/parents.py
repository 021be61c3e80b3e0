"""A parent is the run that another starts from. These are the files by which it hands on what it learnt."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError

from clbench.backbones.checkpoints import read_checkpoint
from clbench.backbones.locate import BackboneSource
from clbench.backbones.model import Backbone
from clbench.backbones.source import Weights
from clbench.errors import InputError, RunError
from clbench.learning.method import Method
from clbench.learning.state import capture, load_tree, restore, save_tensors, save_tree
from clbench.results.store import SUPERSEDED_PROBES, is_whole

BACKBONE_FILE = "backbone.safetensors"
STATE_FILE = "state.safetensors"
PROBES_FOLDER = "probes"


@dataclass(frozen=True)
class SuppliedParent:
    """One that the user names: a finished run's folder, or a backbone's weights alone."""

    name: str
    id: str
    folder: Path | None = None
    backbone: BackboneSource | None = None


def hand_on(method: Method, folder: Path, files: Collection[str]) -> None:
    if BACKBONE_FILE in files:
        if (folder / PROBES_FOLDER).exists():
            # They measured the weights of an earlier training, which may have ended differently.
            earlier = folder / SUPERSEDED_PROBES
            earlier.mkdir(exist_ok=True)
            (folder / PROBES_FOLDER).rename(earlier / str(len(list(earlier.iterdir())) + 1))
        save_tensors(folder / BACKBONE_FILE, method.backbone.net.state_dict())
    if STATE_FILE in files:
        save_tree(folder / STATE_FILE, capture(method))


def trained_backbone(source: BackboneSource, folder: Path, image_size: int) -> Backbone:
    weights = Weights(folder / BACKBONE_FILE, read_checkpoint, source.blueprint)
    try:
        if not is_whole(weights.path):
            raise InputError(f"{weights.path} is missing or damaged.")
        return replace(source, weights=weights).build(image_size, pretrained=True)
    except InputError as error:
        raise InputError(
            f"{error}\nIf {weights.path} is damaged, delete it: its run is then repeated."
        ) from None


def inherit(method: Method, folder: Path, classes: int, device: torch.device, *, supplied: bool) -> None:
    """The parent's state, for the parts that both have: the backbone, the head, an objective's networks."""
    path = folder / STATE_FILE
    try:
        saved = load_tree(path)
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise RunError(f"Cannot read {path} ({error}). Delete it to train that stage again.") from None
    for name, part in method.named_children():
        prefix, own = f"{name}.", part.state_dict()
        values, trainable = (
            {key.removeprefix(prefix): item for key, item in saved[kind].items() if key.startswith(prefix)}
            for kind in ("values", "trainable")
        )
        if own and not values and supplied:
            method.notes.append(f"The stage A that was supplied has no `{name}`, so that started afresh.")
        if not (own and values):
            continue
        sized = [(key, tensor) for key, tensor in part.named_parameters() if tensor.numel()]
        if values.keys() != own.keys() or any(values[key].shape != tensor.shape for key, tensor in sized):
            raise RunError(
                f"The `{name}` of stage A does not fit that of this method. Use the settings that "
                f"stage A was trained with, or give --stage-a its {BACKBONE_FILE} alone."
            )
        restore(part, {"values": values, "trainable": trainable}, device)
    if sum(getattr(method.head, "task_sizes", [classes])) != classes:
        raise RunError(f"Stage A's head does not have A's {classes} classes. Give its {BACKBONE_FILE} alone.")
