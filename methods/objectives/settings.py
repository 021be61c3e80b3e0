"""The settings of the objectives. docs/objectives.md says which are published and which are our choices."""

import hashlib
import os
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import computed_field, field_validator

from clbench import Settings, Training, from_recipe

_ALIASES = {"self-supervised": "relicv2", "ssl": "relicv2"}


class SelfSupervision(Settings):
    hidden: int = from_recipe(4096, ge=1)
    projection: int = from_recipe(256, ge=1)
    ema: float = from_recipe(0.996, ge=0, le=1)
    """How much of itself the target keeps in the first step. It rises to 1 in the last."""
    min_area: float | None = from_recipe(None, gt=0, le=1)
    """Of a large view. None stands for 0.08 in BYOL, and 0.14 in the others."""
    blur: bool = from_recipe(True)
    large_views: int = from_recipe(4, ge=1)
    small_views: int = from_recipe(2, ge=0)
    small_size: float = from_recipe(0.43, gt=0, le=1)
    """A small view's side, as a share of the input's: 96 px of 224."""
    min_small_area: float = from_recipe(0.05, gt=0, le=1)
    negatives: int = from_recipe(10, ge=1)
    temperature: float = from_recipe(0.2, gt=0)
    contrast_weight: float = from_recipe(0.3, ge=0)
    invariance_weight: float = from_recipe(0.1, ge=0)
    """At 5, the value recalled for SemPPL, a small network learnt nothing."""
    masks: str | None = from_recipe(None)
    """A folder of saliency masks."""
    masking: float = from_recipe(0.1, ge=0, le=1)
    label_fraction: float = from_recipe(0.1, ge=0, le=1)
    queue_size: int = from_recipe(81_920, ge=1)
    """20 batches of 4,096."""
    semantic_positives: int = from_recipe(3, ge=1)
    semantic_weight: float = from_recipe(0.2, ge=0)

    @field_validator("masks")
    @classmethod
    def _holds_masks(cls, folder: str | None) -> str | None:
        if folder is not None and not any(Path(folder).expanduser().glob("*.png")):
            raise ValueError("that is not a folder with PNG files. Give the folder of the saliency masks")
        return folder

    @computed_field  # type: ignore[prop-decorator]
    @property
    def masks_listing(self) -> str | None:
        """Makes other masks in the same folder another run."""
        return self.masks and _listing_digest(Path(self.masks).expanduser().resolve())


class ObjectiveRecipe(Training):
    objective: Literal[
        "supervised",
        "byol",
        "relicv2",
        "semppl",
        "supervised+byol",
        "supervised+relicv2",
        "supervised+semppl",
    ] = from_recipe("supervised")
    ssl: SelfSupervision = SelfSupervision()
    objective_settings: ClassVar[tuple[str, ...]] = ("objective", "ssl")

    @field_validator("objective", mode="before")
    @classmethod
    def _in_the_papers_words(cls, name: Any) -> Any:
        return (
            "+".join(_ALIASES.get(part, part) for part in name.split("+")) if isinstance(name, str) else name
        )


@cache
def _listing_digest(folder: Path) -> str:
    """Names and sizes only: reading a million masks would hold up every command."""
    with os.scandir(folder) as entries:
        listing = sorted((entry.name, entry.stat().st_size) for entry in entries)
    return hashlib.sha256(repr(listing).encode()).hexdigest()[:16]
