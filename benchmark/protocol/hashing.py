"""Which fields enter a hash. One that is at its default stays out, so adding a field disturbs no result.

The first release hashed all of its fields. first_fields.json lists those, and never changes.
"""

import json
from inspect import get_annotations
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from clbench.protocol.settings import Settings, as_plain, flatten

_ALWAYS_HASHED = json.loads((Path(__file__).parent / "first_fields.json").read_bytes())


def hashed_fields(model: BaseModel, kind: str, include: set[str] | None = None) -> dict[str, Any]:
    """`kind` is `run` or `protocol`."""
    every = model.model_dump(mode="json", include=include)
    always = {key: value for key, value in every.items() if key in _ALWAYS_HASHED[kind]}
    return always | model.model_dump(mode="json", include=include, exclude_defaults=True)


def unhashed_settings(config: Settings) -> list[str]:
    """A plug-in's own settings are always hashed, as they were by the first release."""
    classes = [cls for cls in type(config).__mro__ if not cls.__module__.startswith("clbench.")]
    own = {name for cls in classes for name in get_annotations(cls)}
    hashed = {*_ALWAYS_HASHED["settings"], *flatten(config.model_dump(exclude_defaults=True))}
    return [key for key in as_plain(config) if key not in hashed and key.partition(".")[0] not in own]
