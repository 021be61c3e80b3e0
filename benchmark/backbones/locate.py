"""From a backbone's name to its weights on this machine."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from clbench.backbones.blueprint import Blueprint
from clbench.backbones.catalog import BackboneInfo, describe_backbone
from clbench.backbones.checkpoints import (
    checkpoint_format,
    infer_architecture,
    pooling_options,
    read_backbone,
    read_checkpoint,
)
from clbench.backbones.source import BackboneSource, Triple, Weights
from clbench.backbones.store import hub_file, published_file
from clbench.backbones.transformers_format import read_statistics, read_transformers_weights, translate_config
from clbench.errors import InputError, MissingError

__all__ = ["BackboneSource", "locate_backbone"]

_HUB_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_IMAGENET: tuple[Triple, Triple] = (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)

_log = logging.getLogger(__name__)


def locate_backbone(name: str, *, download: bool) -> BackboneSource:
    """Find the weights that `name` stands for. The network is used only with `download`, for absent files."""
    info = describe_backbone(name)
    match info.origin:
        case "seed":
            return _timm_source(info, Blueprint(info.timm_name), None)
        case "timm":
            blueprint = Blueprint(info.timm_name)
            path = _timm_weights(info, blueprint, download)
            return _timm_source(info, blueprint, Weights(path, read_checkpoint, blueprint))
        case "hub" | "folder":
            return _transformers_source(info, download)
        case "url" | "manual":
            return _file_source(info, published_file(info, info.address, info.file_name, download=download))
        case "file":
            return _file_source(info, Path(info.address))


def _timm_source(info: BackboneInfo, blueprint: Blueprint, weights: Weights | None) -> BackboneSource:
    config = blueprint.config
    mean, std = _IMAGENET if info.imagenet_statistics else (config.mean, config.std)
    if len(mean) != 3 or len(std) != 3:
        raise InputError(f"{info.name} does not take RGB images. Choose another backbone.")
    standard = Blueprint(blueprint.architecture)
    return BackboneSource(info, standard.timm_name, standard, weights, mean, std, blueprint.image_size)


def _timm_weights(info: BackboneInfo, blueprint: Blueprint, download: bool) -> Path:
    config = blueprint.config
    if config.hf_hub_id:
        special = config.hf_hub_filename
        # Like timm, take the safetensors twin of a pickle if there is one.
        names = (re.sub(r"pytorch_model\.bin$", "model.safetensors", special), special) if special else None
        return _required(info, config.hf_hub_id, names or _HUB_WEIGHTS, download)
    if isinstance(config.url, str) and config.url:
        return published_file(info, config.url, config.url.rpartition("/")[2], download=download)
    architecture = blueprint.architecture
    raise InputError(
        f"timm has no weights for {info.name}. Use {architecture}.random or {architecture}=FILE."
    )


def _file_source(info: BackboneInfo, path: Path) -> BackboneSource:
    if not path.is_file():
        raise MissingError(f"There is no checkpoint file at {path}. Check the path given as the backbone.")
    haiku = checkpoint_format(path) == "Haiku"
    # The other formats are mapped rather than read, so a look at their keys is cheap.
    state = {} if haiku and info.timm_name else read_backbone(path)
    timm_name = info.timm_name or infer_architecture(state, path)
    blueprint = Blueprint(timm_name, pooling_options(timm_name, state), same_padding=haiku)
    source = _timm_source(info, blueprint, Weights(path, read_backbone, blueprint))
    if info.pretraining == "unknown" and "." not in timm_name and (source.mean, source.std) != _IMAGENET:
        _log.warning(
            "%s does not say how to normalise images, so timm's default for %s is assumed: mean %s, std %s. "
            "To change that, name weights that were trained alike, as in vit-b16-mae=FILE.",
            *(path.name, timm_name, source.mean, source.std),
        )
    return source


def _transformers_source(info: BackboneInfo, download: bool) -> BackboneSource:
    # The configuration comes first, so that an unsupported model is refused before its weights are fetched.
    translation = translate_config(_required(info, info.address, ["config.json"], download))
    if preprocessor := _find(info, info.address, ["preprocessor_config.json"], download):
        mean, std = read_statistics(preprocessor)
    else:
        mean, std = _IMAGENET if "dinov2" in translation.architecture else ((0.5,) * 3, (0.5,) * 3)
        _log.warning("%s has no preprocessor_config.json: assuming mean %s and std %s.", info.name, mean, std)
    path = _required(info, info.address, _HUB_WEIGHTS, download)
    weights = Weights(path, read_transformers_weights, translation.exact)
    return BackboneSource(
        info, translation.architecture, translation.standard, weights, mean, std, translation.image_size
    )


def _find(info: BackboneInfo, place: str, names: Sequence[str], download: bool) -> Path | None:
    if info.origin == "folder":
        return next((path for name in names if (path := Path(place, name)).is_file()), None)
    return hub_file(info, place, names, download=download)


def _required(info: BackboneInfo, place: str, names: Sequence[str], download: bool) -> Path:
    if path := _find(info, place, names, download):
        return path
    raise MissingError(
        f"Found no {' or '.join(names)} in {place}. Check the name; weights must be in one file, not in "
        "shards. A checkpoint by itself is given as --backbone FILE or ARCHITECTURE=FILE."
    )
