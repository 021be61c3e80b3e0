"""A module's attributes as plain data. Classes and functions are stored by name, and never imported."""

import sys
from collections.abc import Mapping
from enum import Enum
from functools import cached_property, partial
from inspect import isclass, isfunction, ismethod, ismodule
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.hooks import RemovableHandle

from clbench.learning.frozen import Frozen
from clbench.learning.state import StateError
from clbench.protocol.settings import Settings

HOOKS = ("_forward_pre_hooks", "_forward_hooks")

_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "Size": torch.Size}
_LIBRARIES = ("torch.nn.", "timm.", "clbench.")
_OF_LAYERS = (
    "torch.nn.functional",
    "torch.nn.modules.",
    "torch.nn.utils.",
    "timm.layers.",
    "clbench.methods.",
)
_PLUGIN_PREFIX = "clbench_plugin_"


class UnstorableError(Exception):
    """The argument says what the value is."""


class Definitions:
    """The classes and functions that a method's own code defines or imports, and those of the libraries."""

    def __init__(self, classes: set[type]) -> None:
        self._classes = classes

    def name_of(self, item: Any) -> str:
        name = _name(item)
        if self._find(name) is not item:
            raise UnstorableError(
                f"{getattr(item, '__qualname__', item)}, which has no name outside its function"
            )
        return name

    def named(self, name: str) -> Any:
        if (found := self._find(name)) is None:
            raise StateError(f"The saved state needs {name}, which the method does not import. Import it.")
        return found

    def _find(self, name: str) -> Any:
        if name in self._own:
            return self._own[name]
        module, _, path = name.partition(":")
        found: Any = sys.modules.get(module)
        for part in path.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        if isclass(found) and issubclass(found, nn.Module | Enum):
            return found
        # A stranger's model must not reach other functions, as through "torch.nn.parallel:os.system".
        return found if module.startswith(_OF_LAYERS) and callable(found) and _name(found) == name else None

    @cached_property
    def _own(self) -> dict[str, Any]:
        """Not through `sys.modules`, where a plug-in that was loaded twice has only its later self."""
        bases = {base for cls in self._classes for base in cls.__mro__}
        own = [base for base in bases if not base.__module__.startswith(("builtins", *_LIBRARIES))]
        functions = [item for base in own for item in vars(base).values() if isfunction(item)]
        spaces = {id(function.__globals__): function.__globals__ for function in functions}
        items = [item for space in spaces.values() for item in space.values()]
        items += [inner for item in items if ismodule(item) for inner in _modules_in(vars(item))]
        items += [inner for item in _modules_in(dict(enumerate(items))) for inner in _modules_in(vars(item))]
        return {_name(item): item for item in [*items, *own] if isclass(item) or isfunction(item)}


def _modules_in(space: Mapping[Any, Any]) -> list[type]:
    return [item for item in list(space.values()) if type(item) is type and issubclass(item, nn.Module)]


def _name(item: Any) -> str:
    if getattr(F, name := getattr(item, "__name__", ""), ...) is item:
        return f"{F.__name__}:{name}"
    module = getattr(item, "__module__", None) or ""
    # A plug-in's module is named after its path, which is another on another machine.
    return f"{'' if module.startswith(_PLUGIN_PREFIX) else module}:{getattr(item, '__qualname__', '')}"


class Codec:
    """`modules` and `given` name what a value may refer to: the method's parts, and what __init__ made."""

    def __init__(
        self, modules: Mapping[str, nn.Module], given: Mapping[str, Any], definitions: Definitions
    ) -> None:
        self.modules, self.given, self.definitions = modules, given, definitions
        self.names = {id(module): name for name, module in modules.items()}
        self._given_names = {id(value): name for name, value in given.items()}

    def encode(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        try:
            return self._tagged(value)
        except (UnstorableError, RecursionError):
            if id(value) not in self._given_names:
                raise
            return ["given", self._given_names[id(value)]]

    def _tagged(self, value: Any) -> list[Any]:
        kind, encode = type(value).__name__, self.encode
        if type(value) is _CONTAINERS.get(kind):
            return [kind, *map(encode, value)]
        match value:
            case dict() if type(value) is dict:
                return ["dict", *map(encode, value.items())]
            case range():
                return ["range", value.start, value.stop, value.step]
            case np.number() | np.bool_():
                return ["scalar", value.dtype.name, value.item()]
            case Enum():
                return ["enum", self.definitions.name_of(type(value)), value.name]
            case torch.dtype():
                return ["dtype", str(value).removeprefix("torch.")]
            case torch.device():
                return ["device"]
            case nn.Module() if id(value) in self.names:
                return ["module", self.names[id(value)]]
            case Frozen() if type(value) is Frozen:
                return ["frozen", encode(value.backbone)]
            case partial():
                return ["partial", *map(encode, (value.func, value.args, value.keywords))]
            case RemovableHandle():
                return ["handle", *self._place_of(value)]
            case Settings() if twins := [
                name for name, item in self.given.items() if value.__eq__(item) is True
            ]:
                return ["given", twins[0]]
        if ismethod(value) and getattr(type(value.__self__), value.__name__, None) is value.__func__:
            return ["method", encode(value.__self__), value.__name__]
        if callable(value) and hasattr(value, "__qualname__") and id(value) not in self._given_names:
            return ["named", self.definitions.name_of(value)]
        raise UnstorableError(f"a {kind}")

    def _place_of(self, handle: RemovableHandle) -> list[Any]:
        """Empty if its hook has been removed."""
        hooks = (
            (name, kind, list(vars(part)[kind])) for name, part in self.modules.items() for kind in HOOKS
        )
        return next(([name, kind, ids.index(handle.id)] for name, kind, ids in hooks if handle.id in ids), [])

    def decode(self, data: Any, device: torch.device) -> Any:
        if not isinstance(data, list):
            return data
        kind, *parts = data
        items = [self.decode(part, device) for part in parts]
        match kind:
            case "dict":
                return dict(items)
            case "range":
                return range(*items)
            case "scalar":
                return np.dtype(items[0]).type(items[1])
            case "enum":
                return self.definitions.named(items[0])[items[1]]
            case "dtype":
                return {str(item): item for item in vars(torch).values() if type(item) is torch.dtype}[
                    f"torch.{items[0]}"
                ]
            case "device":
                return device
            case "module" | "given":
                return (self.modules if kind == "module" else self.given)[items[0]]
            case "frozen":
                return Frozen(*items)
            case "partial":
                return partial(items[0], *items[1], **items[2])
            case "handle":
                return self._handle(*items)
            case "method":
                method = getattr(*items)
                if not ismethod(method) or (items[1].startswith("__") and items[1] != "__call__"):
                    raise StateError(f"The saved state names {items[1]!r}, which is no method.")
                return method
            case "named":
                return self.definitions.named(*items)
        return _CONTAINERS[kind](items)

    def _handle(self, name: str = "", kind: str = HOOKS[0], place: int = 0) -> RemovableHandle:
        owner = self.modules[name] if name else nn.Module()
        handle = RemovableHandle(vars(owner)[kind], extra_dict=vars(owner)[f"{kind}_with_kwargs"])
        if name:
            handle.id = list(vars(owner)[kind])[place]
        return handle
