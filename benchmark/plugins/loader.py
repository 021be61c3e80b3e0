"""From a method's name to its class, its add-ons and the fingerprint of its source."""

import sys
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from clbench.errors import InputError, unknown_name
from clbench.learning.method import Method
from clbench.plugins.classes import LiveClass
from clbench.plugins.code import Code
from clbench.plugins.importing import import_file
from clbench.plugins.inputs import Inputs, watching
from clbench.plugins.registry import (
    MethodEntry,
    add_ons,
    built_in_folder,
    built_in_methods,
    built_in_versions,
    find_method,
)
from clbench.plugins.rules import check_declarations
from clbench.plugins.source import Source, SourceFingerprints, explain, fingerprints
from clbench.protocol.settings import setting_fields

MethodName = str | Path | type[Method]


@dataclass(frozen=True)
class LoadedMethod:
    name: str
    cls: type[Method]
    built_in: bool
    source: Source
    fingerprints: SourceFingerprints
    versions: dict[str, int]
    code: Code
    inputs: Inputs = field(default_factory=dict)
    """The files that it read as it was loaded. Of a class, the variables that it uses."""
    given: str = ""
    """The name or path that loaded it."""

    @property
    def root(self) -> Path:
        return Path(self.code.root).absolute()

    @property
    def code_files(self) -> set[str]:
        return {*map(str, self.source.own_files), *(() if self.given else LiveClass(self.cls).code_files)}

    def lasting_inputs(self) -> Inputs:
        """Without the variables that its runs change, such as a list of losses."""
        now = self.inputs if self.given else LiveClass(self.cls).values
        return {name: digest for name, digest in self.inputs.items() if now.get(name) == digest}

    @property
    def fingerprint(self) -> str:
        return self.fingerprints.syntax

    @property
    def base_name(self) -> str:
        """The name without add-ons, under which benchmarks list a method's own recipe."""
        return self.name.partition("+")[0]

    def explain(self, error: BaseException) -> str:
        ours = self.built_in and not isinstance(error, InputError)
        return explain(error, self.source.all_built_in_files if ours else self.source.own_files)


def load_method(name: MethodName) -> LoadedMethod:
    if isinstance(name, type):
        return _from_class(name)
    base, extensions = _split_add_ons(str(name))
    entry = find_method(base)
    cls, source, inputs = _load(entry)
    check_declarations(cls, entry.name)
    for extension in extensions:
        wrap, more, _ = _load(add_ons()[extension])
        cls, source = wrap(cls), source | more
    main = Path(entry.location) if entry.origin in ("file", "submission") else None
    code = Code.of(source.own_files, main, entry.attribute)
    loaded = _loaded(
        "+".join([entry.name, *extensions]), cls, source, code, built_in=entry.origin == "built-in"
    )
    versions = loaded.versions | ({entry.name: entry.version} if entry.version else {})
    return replace(loaded, versions=versions, inputs=inputs, given=str(name))


def _loaded(
    name: str, cls: type[Method], source: Source, code: Code, *, built_in: bool = False
) -> LoadedMethod:
    parts = name.split("+")
    if not built_in:
        files = source.all_built_in_files
        parts = [
            key for key, entry in (built_in_methods() | add_ons()).items() if entry.built_in_file in files
        ]
    versions = {part: built_in_versions()[part] for part in parts}
    return LoadedMethod(
        name, cls, built_in, source, fingerprints(source.own_files, source.built_in_digests), versions, code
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


def _load(entry: MethodEntry) -> tuple[Any, Source, Inputs]:
    source = Source()
    try:
        if entry.origin in ("file", "submission"):
            path = Path(entry.location).resolve()
            source = Source.of_plugin(path, {"": path.parent})
            with watching(set(map(str, source.own_files)), path.parent) as inputs:
                module = import_file(path)
        else:
            source, inputs = _source_of_module(entry), {}
            module = import_module(entry.location)
    except (Exception, SystemExit) as error:
        cause = explain(error, source.own_files)
        raise InputError(f"The method {entry.name!r} cannot be loaded. {cause}") from None
    return _pick(module, entry), source, inputs


def _source_of_module(entry: MethodEntry) -> Source:
    spec = find_spec(entry.location)
    if spec is None or spec.origin is None:
        return Source()
    file, top = Path(spec.origin).resolve(), entry.location.partition(".")[0]
    if file.is_relative_to(built_in_folder()):
        return Source(built_in_files=frozenset({file}))
    return Source.of_plugin(file, {top: file.parents[spec.parent.count(".")]} if spec.parent else {})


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
    check_declarations(cls, cls.__name__)
    name = getattr(sys.modules.get(cls.__module__), "__file__", None)
    live = LiveClass(cls)
    # A class built inside a function can differ from call to call while its file stays the same.
    if name is None or "<locals>" in cls.__qualname__:
        source = Source(built_in_files=frozenset(live.built_in_files))
        loaded = _loaded(cls.__name__, cls, source, Code(module=cls.__module__))
        own = SourceFingerprints(live.fingerprint, live.fingerprint)
        return replace(loaded, fingerprints=own, inputs=live.values)
    file = Path(name)
    if file.resolve().is_relative_to(built_in_folder()):
        code = Code(attribute=cls.__name__, module=cls.__module__)
        return _loaded(cls.__name__, cls, Source(built_in_files=frozenset({file.resolve()})), code)
    root = file.parents[min(cls.__module__.count("."), len(file.parents) - 1)]
    source = Source.of_plugin(file, {"": root})
    code = Code.of(source.own_files, file, cls.__name__, cls.__module__)
    return replace(_loaded(cls.__name__, cls, source, code), inputs=live.values)
