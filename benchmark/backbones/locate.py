"""From a backbone's name to its weights on this machine."""

from safetensors.torch import load_file

from clbench.backbones.blueprint import Blueprint
from clbench.backbones.catalog import describe_backbone
from clbench.backbones.source import BackboneSource, Weights
from clbench.backbones.store import hub_file
from clbench.errors import InputError

__all__ = ["BackboneSource", "locate_backbone"]


def locate_backbone(name: str, *, download: bool) -> BackboneSource:
    info = describe_backbone(name)
    if info.origin not in ("seed", "timm"):
        raise InputError(f"{info.name} is not a timm model.")
    blueprint = Blueprint(info.timm_name)
    config = blueprint.config
    weights = None
    if info.origin == "timm":
        path = hub_file(info, config.hf_hub_id, ["model.safetensors"], download=download)
        weights = Weights(path, load_file, blueprint)
    standard = Blueprint(blueprint.architecture)
    return BackboneSource(
        info, standard.architecture, standard, weights, config.mean, config.std, blueprint.image_size
    )
