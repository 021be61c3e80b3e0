"""From a method's name to its class, its add-ons and the fingerprint of its source."""

import inspect
import logging
import sys
import uuid
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from clbench.errors import InputError, unknown_name
from clbench.learning.method import Method, Need
from clbench.plugins.importing import import_file
from clbench.plugins.registry import (
    BUILT_IN_PACKAGE,
    MethodEntry,
    add_ons,
    built_in_folder,
    find_method,
)
from clbench.plugins.source import explain, source_files, source_fingerprint
from clbench.protocol.access import Sees
from clbench.protocol.settings import Settings, setting_fields

MethodName = str | Path | type[Method]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedMethod:
    name: str
    cls: type[Method]
    built_in: bool
    files: frozenset[Path]
    fingerprint: str

    @property
    def base_name(self) -> str:
        """The name without add-ons, under which benchmarks list a method's own recipe."""
        return self.name.partition("+")[0]

    def explain(self, error: BaseException) -> str:
        own = {file for file in self.files if built_in_folder() not in file.parents}
        return explain(error, own if isinstance(error, InputError) or not self.built_in else self.files)


def load_method(name: MethodName) -> LoadedMethod:
    if isinstance(name, type):
        return _from_class(name)
    base, extensions = _split_add_ons(str(name))
    entry = find_method(base)
    cls, files = _load(entry)
    _require_method(cls, entry.name)
    for extension in extensions:
        wrap, more_files = _load(add_ons()[extension])
        cls, files = wrap(cls), files | more_files
    full_name = "+".join([entry.name, *extensions])
    return LoadedMethod(
        full_name, cls, entry.origin == "built-in", frozenset(files), source_fingerprint(files)
    )


@cache
def add_on_keys() -> frozenset[str]:
    """The settings that add-ons bring, such as `align.tau`."""
    wrapped = [_load(entry)[0](Method) for entry in add_ons().values()]
    return frozenset(key for cls in wrapped for key in setting_fields(cls.Config) if "." in key)


def _split_add_ons(name: str) -> tuple[str, list[str]]:
    """A `+` within a path, as in c++/mine.py, starts no add-on."""
    base, plus, last = name.rpartition("+")
    if not plus or not last.replace("-", "_").isidentifier() or Path(name).exists():
        return name, []
    if last not in add_ons():
        raise unknown_name("add-on", last, add_ons())
    base, earlier = _split_add_ons(base)
    return base, [*earlier, last]


def _load(entry: MethodEntry) -> tuple[Any, set[Path]]:
    is_file = entry.origin in ("file", "submission")
    files: set[Path] = set()
    try:
        if is_file:
            path = Path(entry.location).resolve()
            files = source_files(path, {BUILT_IN_PACKAGE: built_in_folder(), "": path.parent})
            module = import_file(path)
        else:
            files = _files_of_module(entry.location)
            module = import_module(entry.location)
    except (Exception, SystemExit) as error:
        raise InputError(f"The method {entry.name!r} cannot be loaded. {explain(error, files)}") from None
    return _pick(module, entry), files


def _files_of_module(name: str) -> set[Path]:
    spec = find_spec(name)
    if spec is None or spec.origin is None:
        return set()
    file, top = Path(spec.origin), name.partition(".")[0]
    packages = {BUILT_IN_PACKAGE: built_in_folder()}
    if top != "clbench" and spec.parent:
        packages[top] = file.parents[spec.parent.count(".")]
    return source_files(file, packages)


def _pick(module: ModuleType, entry: MethodEntry) -> Any:
    classes = {
        name: item
        for name, item in vars(module).items()
        if isinstance(item, type) and issubclass(item, Method)
    }
    if entry.attribute:
        if not hasattr(module, entry.attribute):
            raise unknown_name(f"class of {entry.location}", entry.attribute, classes)
        return getattr(module, entry.attribute)
    # What an add-on builds, as in `Mine = Aligned(Base)`, is defined here although its code is not.
    own = {
        name: cls
        for name, cls in classes.items()
        if cls.__module__ == module.__name__ or "<locals>" in cls.__qualname__
    }
    leaves = {
        name: cls for name, cls in own.items() if not any(cls in other.__mro__[1:] for other in own.values())
    }
    if not leaves:
        raise InputError(f"{entry.location} defines no subclass of clbench.Method. See `clbench new-method`.")
    if len(set(leaves.values())) > 1:
        raise InputError(
            f"{entry.location} defines several methods: {', '.join(leaves)}. "
            f"Choose one, as in {entry.location}:{next(reversed(leaves))}."
        )
    return next(iter(leaves.values()))


def _from_class(cls: type[Method]) -> LoadedMethod:
    _require_method(cls, cls.__name__)
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    # A class built inside a function can differ from call to call while its file stays the same.
    if file is None or "<locals>" in cls.__qualname__:
        log.warning("%s has no source of its own to fingerprint, so its runs are never reused.", cls.__name__)
        return LoadedMethod(cls.__name__, cls, False, frozenset(), uuid.uuid4().hex)
    depth = cls.__module__.count(".")
    root = Path(file).parents[min(depth, len(Path(file).parents) - 1)]
    files = source_files(Path(file), {BUILT_IN_PACKAGE: built_in_folder(), "": root})
    return LoadedMethod(cls.__name__, cls, False, frozenset(files), source_fingerprint(files))


def _require_method(cls: Any, name: str) -> None:
    if not (inspect.isclass(cls) and issubclass(cls, Method)):
        raise InputError(f"{name} is not a subclass of clbench.Method. See `clbench new-method`.")
    if cls.learn is Method.learn:
        raise InputError(f"{name} must define learn(self, task).")
    if not (inspect.isclass(cls.Config) and issubclass(cls.Config, Settings)):
        raise InputError(f"The Config of {name} must be a subclass of clbench.Recipe or clbench.Settings.")
    if Need.BUDGET in cls.needs:
        if cls.sees not in tuple(Sees) or cls.starts_from not in ("previous", "random"):
            raise InputError(
                f"{name} is a pretraining strategy, so `sees` must be 'current' (B), 'earlier' (A and B) or "
                "'previous' (A), and `starts_from` 'previous' (stage A) or 'random'."
            )
        if cls.needs & {Need.MEMORY, Need.HISTORY}:
            raise InputError(
                f"{name} is a pretraining strategy, and stage A fills no memory. To replay A, declare "
                '`sees = "earlier"` and choose images with task.select.'
            )
    elif cls.sees not in ("current", "earlier", "all") or cls.starts_from not in ("pretrained", "random"):
        raise InputError(
            f"In {name}, `sees` must be 'current', 'earlier' or 'all', and `starts_from` 'pretrained' or "
            "'random'. A pretraining strategy has more choices, and declares Need.BUDGET."
        )
    if Need.MEMORY in cls.needs and "memory_size" not in setting_fields(cls.Config):
        raise InputError(
            f"{name} needs memory, so its Config must have `memory_size: int`, the most images kept."
        )
