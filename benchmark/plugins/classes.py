"""What a class from a notebook or a script consists of: its code, and the variables that it uses."""

import sys
from argparse import Namespace
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import cached_property, partial
from inspect import isclass, isfunction, ismodule
from pathlib import Path, PurePath
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from pydantic import BaseModel
from torch import Tensor, nn

from clbench.files import fingerprint
from clbench.learning.state import digest
from clbench.plugins.inputs import VALUE, Inputs
from clbench.plugins.registry import BUILT_IN_PACKAGE


class LiveClass:
    """Follows a class to every function, class and variable of the user's that it refers to."""

    def __init__(self, cls: type) -> None:
        self.code_files: set[str] = set()
        self.built_in_files: set[Path] = set()
        self.values: Inputs = {}
        self._seen: dict[int, object] = {}
        self.fingerprint = fingerprint(self._described(cls))

    def _described(self, item: Any) -> Any:
        if isclass(item) or isfunction(item):
            return self._definition(item)
        match item:
            case staticmethod() | classmethod():
                return self._described(item.__func__)
            case property():
                return self._described(item.fget)
            case cached_property():
                return self._described(item.func)
            case partial():
                return self._described([item.func, item.args, item.keywords])
            case (
                None
                | bool()
                | int()
                | float()
                | str()
                | bytes()
                | range()
                | PurePath()
                | Enum()
                | np.generic()
            ):
                return repr(item)
            case Tensor():
                return digest(item)
            case nn.Module():
                return [self._described(type(item)), digest(dict(item.named_parameters()))]
            case np.ndarray():
                return digest(item.tobytes().hex())
        return self._container(item) if self._is_new(item) else type(item).__name__

    def _container(self, item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [self._described(each) for each in item]
        if isinstance(item, set | frozenset):
            return sorted(map(self._described, item), key=str)
        if isinstance(item, dict):
            return [self._described(list(item)), [self._described(each) for each in item.values()]]
        if isinstance(item, Namespace | SimpleNamespace | BaseModel) or is_dataclass(item):
            return self._container(getattr(item, "__dict__", {}))
        if ismodule(item) and _is_users(item.__name__):
            return self._container({key: each for key, each in vars(item).items() if key[0] != "_"})
        return type(item).__name__

    def _definition(self, item: Any) -> Any:
        module = item.__module__ or ""
        if module.startswith(f"{BUILT_IN_PACKAGE}."):
            self.built_in_files.add(Path(str(sys.modules[module].__file__)).resolve())
            # An add-on holds the class that it wraps in a closure.
            wrapped = getattr(vars(item).get("__init__"), "__closure__", None) or ()
            inner = [cell.cell_contents for cell in wrapped if cell.cell_contents is not item]
            return [module, item.__qualname__, *map(self._described, inner)]
        if not (_is_users(module) and self._is_new(item)):
            return [module, item.__qualname__]
        if isfunction(item):
            return self._function(item)
        # A Config's fields are part of a run's id anyway.
        members = {
            name: member
            for name, member in vars(item).items()
            if callable(member) or not (name.startswith(("__", "_abc_")) or issubclass(item, BaseModel))
        }
        return [item.__name__, *map(self._described, item.__bases__), self._container(members)]

    def _function(self, function: FunctionType) -> Any:
        code = function.__code__
        self.code_files.add(code.co_filename)
        used = {name: function.__globals__[name] for name in _names(code) if name in function.__globals__}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # A variable that is not set yet.
                used[name] = cell.cell_contents
        definitions = []
        for name, item in sorted(used.items()):
            if isclass(item) or isfunction(item):
                definitions.append(self._definition(item))
            elif VALUE + name not in self.values and not (ismodule(item) and not _is_users(item.__name__)):
                self.values[VALUE + name] = fingerprint(self._described(item))
        defaults = self._described([function.__defaults__, function.__kwdefaults__])
        return [_instructions(code), defaults, definitions]

    def _is_new(self, item: object) -> bool:
        is_new = id(item) not in self._seen
        self._seen[id(item)] = item
        return is_new


def _is_users(module: str) -> bool:
    top = module.partition(".")[0]
    if top in sys.stdlib_module_names or top == "clbench":
        return False
    folders = Path(getattr(sys.modules.get(module), "__file__", None) or "").parts
    return top == "__main__" or not {"site-packages", "dist-packages"} & set(folders)


def _names(code: CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _instructions(code: CodeType) -> list[Any]:
    """Without its file and its line numbers, which differ from one notebook cell to the next."""

    def constant(value: object) -> object:
        if isinstance(value, CodeType):
            return _instructions(value)
        return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)

    return [code.co_code.hex(), code.co_names, code.co_varnames, list(map(constant, code.co_consts))]
