"""What is known about a backbone from its name alone."""

from dataclasses import dataclass
from typing import Literal

Pretraining = Literal["supervised", "self-supervised", "random", "unknown"]
Origin = Literal["timm", "hub", "folder", "url", "manual", "file", "seed"]


@dataclass(frozen=True)
class BackboneInfo:
    name: str
    """The canonical name, which results record."""
    description: str
    pretraining: Pretraining
    origin: Origin
    """Where the weights come from. `hub` and `folder` are in `transformers` format."""
    address: str = ""
    """The repository, URL or path of the weights."""
    timm_name: str = ""
    """The timm model that receives the weights. Empty when only the files can tell."""
    file_name: str = ""
    """The name under which a `url` or `manual` checkpoint is published."""
    imagenet_statistics: bool = False
    """The weights expect ImageNet's mean and std, whatever `timm_name` declares."""
