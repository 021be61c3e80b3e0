"""The settings that a method's authors published for a data set, and where they come from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from clbench.files import read_toml
from clbench.protocol.settings import flatten

_STAND_INS = {"cifar100": "CIFAR-100", "domainnet": "DomainNet"}
_LENGTH = ("epochs", "step_at")


@dataclass(frozen=True)
class PublishedSettings:
    settings: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    """For the method's row."""


@cache
def tables(kind: str) -> dict[str, Any]:
    """`kind` is `authors` or `pilot`."""
    return read_toml(Path(__file__).with_name(f"settings_of_{kind}.toml"))


def published_settings(
    method: str, dataset: str, recipe: Mapping[str, Any], *, pilot_first: bool
) -> PublishedSettings:
    """Where there are none for `dataset`, those for another stand in, at the length of `recipe`."""
    kinds = ("pilot", "authors") if pilot_first else ("authors",)
    sources = [tables(kind)[method] for kind in kinds if method in tables(kind)]
    for name in (dataset, *_STAND_INS):
        for source in sources:
            if name in source.get("on", {}):
                return _of(source, name, {} if name == dataset else recipe, stands_in=name != dataset)
    notes = ("Its authors give no settings for this data set, so it has clbench's defaults.",)
    return PublishedSettings(notes=notes if sources else ())


def _of(
    source: Mapping[str, Any], name: str, recipe: Mapping[str, Any], *, stands_in: bool
) -> PublishedSettings:
    own = source["on"][name]
    settings = flatten(source.get("settings", {})) | flatten(own.get("settings", {}))
    notes = [own.get("departure") or source.get("departure", "")]
    if stands_in:
        length = ", with this benchmark's epochs" if "epochs" in recipe and "epochs" in settings else ""
        settings = {key: value for key, value in settings.items() if not (key in _LENGTH and key in recipe)}
        notes.insert(
            0, f"No settings are published for this data set, so it has those for {_STAND_INS[name]}{length}."
        )
    return PublishedSettings(settings, tuple(filter(None, notes)))
