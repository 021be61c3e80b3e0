"""What decides a network's output besides its `state_dict`, and whether we can know all of it."""

from inspect import isfunction
from typing import Any

from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from clbench.learning.state import digest

_LIBRARIES = ("torch.", "timm.", "clbench.backbones.")
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
# In eval mode, which is all that gets cached, BatchNorm uses its stored statistics either way.
_ONLY_FOR_TRAINING = frozenset({"training", "batchnorm_statistics_frozen"})


def has_hooks(module: nn.Module) -> bool:
    of_all = torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks
    return bool(module._forward_hooks or module._forward_pre_hooks or of_all)


def has_own_layers(network: nn.Module) -> bool:
    return not all(_is_of_a_library(type(part)) for part in network.modules())


def is_self_contained(network: nn.Module) -> bool:
    """False if its output may depend on something outside it, such as an adapter that a hook calls."""
    parts = list(network.modules())
    if any(map(_is_patched_library_class, set(map(type, parts)))):
        return False
    return not any(has_hooks(part) or _holds_unregistered_state(part) for part in parts)


def description(network: nn.Module) -> list[Any]:
    """Settings such as the kind of pooling change the output without showing in the `state_dict`."""
    return [
        (
            name,
            type(part).__name__,
            part.extra_repr(),
            {key: repr(value) for key, value in _own_attributes(part).items() if _is_plain(value)},
            digest([part._buffers.get(key) for key in sorted(part._non_persistent_buffers_set)]),
        )
        for name, part in network.named_modules()
    ]


def _is_of_a_library(cls: type) -> bool:
    return cls.__module__.startswith(_LIBRARIES)


def _is_patched_library_class(cls: type) -> bool:
    members = (item for base in cls.__mro__ if _is_of_a_library(base) for item in vars(base).items())
    homes = {
        value.__globals__.get("__name__", "")
        for name, value in members
        if "forward" in name and isfunction(value)
    }
    return not all(home.startswith(_LIBRARIES) for home in homes)


def _own_attributes(module: nn.Module) -> dict[str, Any]:
    names = vars(module).keys() - _OF_EVERY_MODULE - _ONLY_FOR_TRAINING
    return {name: vars(module)[name] for name in names}


def _holds_unregistered_state(module: nn.Module) -> bool:
    attributes, cls = _own_attributes(module), type(module)
    if any(callable(getattr(cls, name, None)) for name in attributes):
        return True  # One of its methods has been replaced.
    if _is_of_a_library(cls):
        return any(isinstance(value, Tensor | nn.Module) for value in attributes.values())
    return not all(map(_is_plain, attributes.values()))


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float | BaseModel)
