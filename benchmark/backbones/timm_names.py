"""What a name in timm's registry means."""

from collections.abc import Iterable

import timm
from timm.models import get_deprecated_models, get_pretrained_cfg

from clbench.backbones.catalog import BackboneInfo, Pretraining
from clbench.errors import unknown_name

_SELF_SUPERVISED = {"dino", "dinov2", "dinov3", "mae", "fcmae", "mim", "ijepa", "seer", "mocov3", "byol"}
_LABELLED = {"in1k", "in12k", "in21k", "in22k"}


def describe_timm(name: str, short_names: Iterable[str]) -> BackboneInfo:
    name = get_deprecated_models().get(name) or name  # other toolkits' configs still use the old names
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        known = [*short_names, *(timm.list_pretrained() if tag else timm.list_models())]
        raise unknown_name("backbone", name, known, "`clbench list backbones` shows the short names.")
    if tag == "random":
        return BackboneInfo(name, f"{architecture}, random weights", "random", "seed", "", architecture)
    try:
        config = get_pretrained_cfg(name)
    except RuntimeError:
        tags = [*timm.list_pretrained(f"{architecture}.*"), f"{architecture}.random"]
        raise unknown_name("backbone", name, tags) from None
    full_name = f"{architecture}.{config.tag}" if config and config.tag else architecture
    return BackboneInfo(full_name, f"timm's {full_name}", pretraining_of(full_name), "timm", "", full_name)


def pretraining_of(full_name: str) -> Pretraining:
    """Read a timm tag. The last stage counts: `mae_in1k_ft_in1k` was fine-tuned with labels."""
    words = set(full_name.replace(".", "_").split("_"))
    if "ft" in words and words & _LABELLED:
        return "supervised"
    if words & _SELF_SUPERVISED:
        return "self-supervised"
    return "supervised" if words & _LABELLED else "unknown"
