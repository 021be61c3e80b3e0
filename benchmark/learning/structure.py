"""How a method's modules differ from those that its __init__ made: new ones, moved ones, hooks, attributes.

With that, a newly built method takes the shape that `learn` gave it, and its tensors can be loaded.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from clbench.learning.attributes import HOOKS, Codec, Definitions, UnstorableError
from clbench.learning.state import StateError

Node = dict[str, Any]
"""One module. Keys that start with a dot are its attributes."""

_BUILT, _ADDED = "built ", "added "
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_ADVICE = (
    "Define classes and hooks at the top level of the file, or as methods, and keep tensors in buffers. "
    "What only one task needs belongs in a local variable of learn."
)


class Structure:
    """Make it from a method that has learnt nothing yet."""

    def __init__(self, method: nn.Module) -> None:
        self._root = method
        self._built = {_BUILT + path: module for path, module in method.named_modules()}
        self._given = {
            f"{name}/{key}": value
            for name, module in self._built.items()
            for key, value in (_attributes(module) | _hooks(module)).items()
        }
        self._definitions = Definitions(set(map(type, self._built.values())))
        self._classes = {name: type(module) for name, module in self._built.items()}
        codec = self._codec(self._built)
        self._as_built = {name: self._describe(name, codec, []) for name in self._built}

    def changes(self) -> dict[str, Any]:
        codec, nodes = self._codec(self._built | self._added()), {}
        obstacles: list[str] = []
        for name in codec.modules:
            node, before = self._describe(name, codec, obstacles), self._as_built.get(name, {})
            if changed := {key: value for key, value in node.items() if before.get(key, ...) != value}:
                nodes[name] = changed
        return {"nodes": nodes, "ties": self._ties(), "obstacles": obstacles}

    def rebuild(self, changes: dict[str, Any], device: torch.device) -> None:
        """Modules and tensors that are already in place stay, because an optimiser may hold them."""
        if changes["obstacles"]:
            raise StateError(f"{changes['obstacles'][0]}, so it cannot be saved. {_ADVICE}")
        nodes, present, modules = changes["nodes"], self._added(), dict(self._built)
        for name in nodes.keys() - modules.keys():
            if name.startswith(_BUILT):
                raise StateError(f"The saved state has {_title(name)}, which a newly built method lacks.")
            cls = self._definitions.named(nodes[name]["class"])
            fits = name in present and parametrize.type_before_parametrizations(present[name]) is cls
            modules[name] = present[name] if fits else _blank(cls)
        codec = self._codec(modules)
        wanted = {name: self._as_built.get(name, {}) | nodes.get(name, {}) for name in modules}
        # Attributes come last, because they may refer to hooks.
        for step in (self._arrange, self._set_attributes):
            for name, node in wanted.items():
                step(modules[name], node, codec, device)
        for (first, leaf), *others in changes["ties"]:
            for path, name in others:
                self._root.get_submodule(path)._parameters[name] = self._root.get_submodule(
                    first
                )._parameters[leaf]

    def _codec(self, modules: dict[str, nn.Module]) -> Codec:
        return Codec(modules, self._given, self._definitions)

    def _added(self) -> dict[str, nn.Module]:
        built = set(self._built.values())
        return {_ADDED + path: module for path, module in self._root.named_modules() if module not in built}

    def _describe(self, name: str, codec: Codec, obstacles: list[str]) -> Node:
        module = codec.modules[name]
        node: Node = {
            "modules": [[key, codec.names.get(id(child))] for key, child in module._modules.items()],
            "parameters": [[key, value is not None] for key, value in module._parameters.items()],
            "buffers": [[key, value is not None] for key, value in module._buffers.items()],
            "parametrised": list(module.parametrizations) if parametrize.is_parametrized(module) else [],  # type: ignore[arg-type]
            "unsaved": sorted(module._non_persistent_buffers_set),
        }
        cls: Any = parametrize.type_before_parametrizations(module)
        try:
            if type(module) is not self._classes.get(name):
                node["class"] = self._definitions.name_of(cls)
            node["hooks"] = _encoded_hooks(module, codec)
        except UnstorableError as error:
            obstacles.append(f"The class or a hook of {_title(name)} is {error}")
        # A module that __init__ made has all that it needs; one with extra state restores that itself.
        has_extra_state = cls.get_extra_state is not nn.Module.get_extra_state
        lenient = name in self._built or has_extra_state
        for key, value in _attributes(module).items():
            try:
                data = node[f".{key}"] = codec.encode(value)
                if has_extra_state and isinstance(value, list | dict) and data[0] == "given":
                    node[f".{key}"] = ["unknown"]
            except (UnstorableError, RecursionError) as error:
                node[f".{key}"] = ["unknown"]
                obstacles += [] if lenient else [f"{_title(name)}.{key} holds {error}"]
        if name not in self._built:
            unsaved = [key for key in node["unsaved"] if module._buffers.get(key) is not None]
            obstacles += [f"{_title(name)}.{key} is a buffer with persistent=False" for key in unsaved]
        return node

    def _arrange(self, module: nn.Module, node: Node, codec: Codec, device: torch.device) -> None:
        children = {key: name and codec.modules[name] for key, name in node["modules"]}
        if node["parametrised"]:
            _parametrize(module, node["parametrised"], device)
        elif parametrize.is_parametrized(module):
            module.__class__ = parametrize.type_before_parametrizations(module)
        elif "class" in node:
            module.__class__ = self._definitions.named(node["class"])
        _refill(module._modules, children)
        for kind, held in (("parameters", module._parameters), ("buffers", module._buffers)):
            _refill(
                held, {key: _room(held.get(key), kind, device) if full else None for key, full in node[kind]}
            )
        module._non_persistent_buffers_set = set(node["unsaved"])
        try:
            unchanged = _encoded_hooks(module, codec) == node["hooks"]
        except UnstorableError:
            unchanged = False
        if not unchanged:
            for kind in HOOKS:
                vars(module)[kind].clear()
            for kind, hook, with_kwargs in node["hooks"]:
                register = getattr(module, f"register{kind.removesuffix('s')}")
                register(codec.decode(hook, device), with_kwargs=with_kwargs)

    def _set_attributes(self, module: nn.Module, node: Node, codec: Codec, device: torch.device) -> None:
        held = vars(module)
        for key, data in ((key[1:], data) for key, data in node.items() if key.startswith(".")):
            if data == ["unknown"] or (key in held and _encodes_as(held[key], data, codec)):
                continue
            value = codec.decode(data, device)
            # In place, because several modules may share one list.
            if type(value) is type(held.get(key)) is list:
                held[key][:] = value
            else:
                held[key] = value
        for key in held.keys() & {*module._modules, *module._parameters, *module._buffers}:
            del held[key]

    def _ties(self) -> list[list[tuple[str, str]]]:
        """The places of each parameter that several modules hold."""
        places = defaultdict(list)
        for path, module in self._root.named_modules():
            for leaf, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                places[id(parameter)].append((path, leaf))
        return [group for group in places.values() if len(group) > 1]


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {key: value for key, value in vars(module).items() if key not in _OF_EVERY_MODULE}


def _hooks(module: nn.Module) -> dict[str, Any]:
    return {f"{kind}/{at}": hook for kind in HOOKS for at, hook in enumerate(vars(module)[kind].values())}


def _encoded_hooks(module: nn.Module, codec: Codec) -> list[list[Any]]:
    return [
        [kind, codec.encode(hook), key in vars(module)[f"{kind}_with_kwargs"]]
        for kind in HOOKS
        for key, hook in vars(module)[kind].items()
    ]


def _encodes_as(value: Any, data: Any, codec: Codec) -> bool:
    try:
        return bool(codec.encode(value) == data)
    except (UnstorableError, RecursionError):
        return False


def _title(name: str) -> str:
    return f"self.{name.partition(' ')[2]}".rstrip(".")


def _blank(cls: type[nn.Module]) -> nn.Module:
    """Its own __init__ takes arguments that nobody recorded. All that it made is restored instead."""
    module = cls.__new__(cls)
    nn.Module.__init__(module)
    return module


def _room(present: Any, kind: str, device: torch.device) -> Any:
    if present is not None:
        return present
    empty = torch.empty(0, device=device)
    return nn.Parameter(empty, requires_grad=False) if kind == "parameters" else empty


def _refill(held: dict[str, Any], items: dict[str, Any]) -> None:
    held.clear()
    held.update(items)


def _parametrize(module: nn.Module, names: list[str], device: torch.device) -> None:
    """torch gives such a module a class of its own, with a property for each parametrised tensor."""
    for name in names:
        if not parametrize.is_parametrized(module, name):
            if getattr(module, name, None) is None:
                module.register_parameter(name, _room(None, "parameters", device))
            parametrize.register_parametrization(module, name, nn.Identity(), unsafe=True)
