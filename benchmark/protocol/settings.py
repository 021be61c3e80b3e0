"""Typed settings, those that authors published, and the order: --set, a method's defaults, the recipe."""

import dataclasses
import json
import re
import reprlib
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from inspect import get_annotations
from itertools import product
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

from clbench.errors import InputError, unknown_name
from clbench.files import read_toml

# The fields of format 1, which enter an id even at their defaults.
_ALWAYS_HASHED = json.loads(Path(__file__).with_name("first_fields.json").read_bytes())
_FROM_RECIPE = "from_recipe"
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = 120
MAX_SEED = 2**32 - 1
MAX_SEEDS = 1_000
Seed = Annotated[int, Field(ge=0, le=MAX_SEED)]
Schedule = Literal["constant", "step", "cosine", "epoch-cosine", "quarter-cosine"]


_STAND_INS = {"cifar100": "CIFAR-100", "domainnet": "DomainNet"}
_LENGTH = ("epochs", "step_at")


class Sees(StrEnum):
    """Which training images a method's task holds."""

    CURRENT = "current"
    """Each task's own images. In pretraining, those of B."""
    SO_FAR = "earlier"
    """Each task's images and those of all tasks before it. In pretraining, A and B."""
    ALL = "all"
    """The whole stream as one task."""
    PREVIOUS_STAGE = "previous"
    """In pretraining, A alone."""


class StartsFrom(StrEnum):
    """Which weights a method's backbone has at first."""

    PRETRAINED = "pretrained"
    RANDOM = "random"
    """Outside pretraining, such a method gets the benchmark's scratch recipe."""
    PARENT = "previous"
    """All that its parent run learnt. In pretraining, the parent is stage A."""


class Settings(BaseModel):
    """Base of every method's `Config`: typed, frozen, and closed to unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True)

    @field_validator("*", mode="before")
    @classmethod
    def _as_people_write_it(cls, value: Any, info: ValidationInfo) -> Any:
        """One value stands for a list of one. True does not stand for 1, as it would for pydantic."""
        field = cls.model_fields[info.field_name or ""]
        if value is field.default:
            return value
        annotation, items = str(field.annotation), value if isinstance(value, list | tuple) else [value]
        if any(isinstance(item, bool) for item in items) and _takes_only_numbers(annotation):
            raise ValueError("give a number, not true or false")
        is_list = re.fullmatch(r"tuple\[.*\.\.\.\]( \| None)?", annotation)
        return [value] if is_list and isinstance(value, str | int | float) else value


def _takes_only_numbers(annotation: str) -> bool:
    return bool(re.search(r"\b(int|float)\b", annotation)) and not re.search(r"\b(bool|Any)\b", annotation)


SettingsT = TypeVar("SettingsT", bound=Settings)


def from_recipe(fallback: Any, **constraints: Any) -> Any:
    """A default that yields to the benchmark's recipe. A plain default wins over the recipe."""
    return Field(fallback, json_schema_extra={_FROM_RECIPE: True}, **constraints)


class LaterTasks(Settings):
    """How `fit` trains after the first task."""

    epochs: int | None = from_recipe(None, ge=0)
    """None keeps those of the first task, and 0 trains nothing."""
    lr_factor: float = from_recipe(1.0, gt=0)


class Training(Settings):
    """What `fit` reads, and how the backbone is prepared for it."""

    epochs: int = from_recipe(20, ge=1)
    batch_size: int = from_recipe(128, ge=1)
    optimizer: Literal["sgd", "adam", "adamw", "lars"] = from_recipe("sgd")
    momentum: float = from_recipe(0.9, ge=0, lt=1)
    weight_decay: float = from_recipe(5e-4, ge=0)
    decay_norms_and_biases: bool = from_recipe(True)
    schedule: Schedule = from_recipe("constant")
    step_at: float = from_recipe(0.8, gt=0, le=1)
    warmup: float = from_recipe(0.0, ge=0, lt=1)
    clip_norm: float = from_recipe(0.0, ge=0)
    batchnorm: Literal["frozen", "updating"] = from_recipe("frozen")
    fresh_norm: bool = from_recipe(False)
    later: LaterTasks = LaterTasks()

    # What the harness must know of a subclass's own settings.
    objective_settings: ClassVar[tuple[str, ...]] = ()
    """The one that names the objective of pretraining, and then those that shape its networks."""

    def epochs_of(self, task: int) -> int:
        """For the task of that index."""
        return self.later.epochs if task and self.later.epochs is not None else self.epochs

    @property
    def freezes_backbone(self) -> bool:
        return False

    @property
    def trains_earlier_logits(self) -> bool:
        return False

    @property
    def cached_views(self) -> int:
        """Of each training image, if the backbone is frozen."""
        return 1


class Recipe(Training):
    """Training with one rate for the backbone and another for the head."""

    backbone_lr: float = from_recipe(1e-4, ge=0)
    head_lr: float = from_recipe(1e-2, ge=0)

    @property
    def freezes_backbone(self) -> bool:
        return self.backbone_lr == 0


class ScratchRecipe(Training):
    """Training from random weights."""

    lr: float = from_recipe(0.05, gt=0)
    label_smoothing: float = from_recipe(0.0, ge=0, lt=1)


def setting_fields(config: type[BaseModel]) -> dict[str, FieldInfo]:
    """Every key that `--set` accepts. Nested settings are dotted, as in `align.tau`."""
    fields: dict[str, FieldInfo] = {}
    for name, field in config.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
            fields |= {f"{name}.{key}": inner for key, inner in setting_fields(field.annotation).items()}
        else:
            fields[name] = field
    return fields


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            flat |= {f"{key}.{inner}": item for inner, item in flatten(value).items()}
        else:
            flat[key] = value
    return flat


def as_plain(config: Settings) -> dict[str, Any]:
    return flatten(config.model_dump(mode="json"))


def objective_of(config: Settings) -> dict[str, Any]:
    """Its `objective_settings`, in their order."""
    names = config.objective_settings if isinstance(config, Training) else ()
    return {
        key: value
        for name in names
        for key, value in as_plain(config).items()
        if key.partition(".")[0] == name
    }


def yielding_keys(config: type[Settings]) -> set[str]:
    """The settings whose defaults give way to a benchmark."""
    return {key for key, field in setting_fields(config).items() if _yields(field)}


def resolve(config: type[SettingsT], recipe: Mapping[str, Any], given: Mapping[str, Any]) -> SettingsT:
    """Build a config from those keys of the recipe and of `--set` that it has."""
    fields, yielding = setting_fields(config), yielding_keys(config)
    values = {key: value for key, value in recipe.items() if key in yielding}
    values |= {key: value for key, value in given.items() if key in fields}
    return validated(config, values, "setting")


def validated(model: type[SettingsT], values: Mapping[str, Any], kind: str) -> SettingsT:
    """Validate dotted keys whose values may still be text from the command line."""
    fields = setting_fields(model)
    nested: dict[str, Any] = {}
    for key, value in values.items():
        *parents, leaf = key.split(".")
        level = nested
        for parent in parents:
            level = level.setdefault(parent, {})
        level[leaf] = _from_text(value, fields[key]) if key in fields else value
    try:
        return model.model_validate(nested)
    except ValidationError as error:
        raise InputError(describe_invalid(error, kind, fields)) from None


def describe_invalid(error: ValidationError, kind: str, known: Iterable[str]) -> str:
    lines: dict[str, str] = {}
    known = list(known)
    for item in error.errors():
        key = ".".join(map(str, item["loc"]))
        # A union reports once for each of its members; the first report is enough.
        key = next((name for name in known if f"{key}.".startswith(f"{name}.")), key)
        reason = item["msg"].removeprefix("Value error, ")
        if item["type"] == "extra_forbidden":
            lines.setdefault(key, str(unknown_name(kind, str(item["loc"][-1]), _leaves(known))))
        elif item["type"] == "missing" and isinstance(item["loc"][-1], int):
            lines.setdefault(key, f"The {kind} {key!r} has too few values. Separate them with commas.")
        elif item["type"] == "missing":
            lines.setdefault(key, f"The {kind} {key!r} needs a value.")
        else:
            lines.setdefault(
                key, f"Bad {kind} {key}={_BRIEF.repr(item['input'])}: {reason}." if key else f"{reason}."
            )
    return "\n".join(lines.values())


def _leaves(keys: Iterable[str]) -> list[str]:
    return [part for key in keys for part in key.split(".")]


def _yields(field: FieldInfo) -> bool:
    return isinstance(field.json_schema_extra, dict) and _FROM_RECIPE in field.json_schema_extra


def _from_text(value: Any, field: FieldInfo) -> Any:
    """pydantic reads numbers and booleans from text, but not lists or None."""
    annotation = str(field.annotation)
    if not isinstance(value, str):
        return value
    if value.lower() in ("none", "null") and ("None" in annotation or "Optional" in annotation):
        return None
    if "tuple[" in annotation or "list[" in annotation:
        if value.startswith('["'):  # Texts that may hold commas.
            with suppress(ValueError):
                return json.loads(value)
        items = [item.strip() for item in value.strip("[]() ").split(",") if item.strip()]
        return value if "Literal" in annotation and len(items) == 1 else items
    return value


def hashed_fields(model: BaseModel, kind: str, include: set[str] | None = None) -> dict[str, Any]:
    """A field at its default stays out, so that adding one changes no id. `kind` is `run` or `protocol`."""
    every = model.model_dump(mode="json", include=include)
    always = {key: value for key, value in every.items() if key in _ALWAYS_HASHED[kind]}
    return always | model.model_dump(mode="json", include=include, exclude_defaults=True)


def unhashed_settings(config: Settings) -> list[str]:
    """A plug-in's own settings are always hashed."""
    classes = [cls for cls in type(config).__mro__ if not cls.__module__.startswith("clbench.")]
    own = {name for cls in classes for name in get_annotations(cls)}
    hashed = {*_ALWAYS_HASHED["settings"], *flatten(config.model_dump(exclude_defaults=True))}
    return [key for key in as_plain(config) if key not in hashed and key.partition(".")[0] not in own]


class Configuration(NamedTuple):
    config: Settings
    sweep: Mapping[str, tuple[float, ...]]

    def plain(self) -> dict[str, Any]:
        return as_plain(self.config) | {key: list(values) for key, values in self.sweep.items()}

    def candidates(self) -> list[dict[str, float]]:
        return [dict(zip(self.sweep, values, strict=True)) for values in product(*self.sweep.values())]

    def at(self, candidate: Mapping[str, float]) -> "Configuration":
        return Configuration(self.config.model_copy(update=candidate), {})


class Execution(Settings):
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    micro_batch: int | None = Field(default=None, ge=2)
    """BatchNorm cannot train on one image."""
    deterministic: bool = False
    compile: Literal["auto", "on", "off"] = "auto"

    def recorded(self) -> dict[str, Any]:
        """The choices that make a run another run."""
        return self.model_dump(exclude_defaults=True, exclude={"compile"})


@dataclass(frozen=True)
class PublishedSettings:
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()
    """For the method's row."""
    source: str = ""

    def notes_on(self, config: Mapping[str, Any], changed: Collection[str]) -> list[str]:
        """Also what a run has in place of these settings, apart from those that its user `changed`."""
        keys = [k for k, value in self.settings.items() if k not in changed and config.get(k, value) != value]
        ours, theirs = (", ".join(f"{key}={each[key]}" for key in keys) for each in (config, self.settings))
        other = [f"It has {ours}, where its source has {theirs} for a supervised ViT-B/16."] if keys else []
        return [*self.notes, *other]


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
    place = f"github.com/{source['repository']} at {source['commit']} ({', '.join(own['files'])})"
    return PublishedSettings(settings, tuple(filter(None, notes)), place)
