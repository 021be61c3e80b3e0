"""`clbench.list_methods` and its kin. None imports torch, and none runs a plug-in."""

from typing import Any

from clbench.backbones.catalog import BACKBONES
from clbench.plugins import registry as method_registry
from clbench.protocol import registry

Listing = list[dict[str, Any]]


def list_methods() -> Listing:
    """The name, origin, description and version of each method, built in or plugged in."""
    return [
        {"name": entry.name, "origin": entry.origin, "description": entry.description}
        | {"version": method_registry.built_in_versions().get(entry.name)}
        for entry in method_registry.methods().values()
    ]


def list_add_ons() -> Listing:
    """The name and description of each step that can follow a method, as in `ewc+align`."""
    return [
        {"name": entry.name, "description": entry.description} for entry in method_registry.add_ons().values()
    ]


def list_benchmarks() -> Listing:
    """Every value of each registered benchmark."""
    return [benchmark.model_dump(mode="json") for benchmark in registry.benchmarks().values()]


def list_suites() -> Listing:
    """The name, description and benchmarks of each suite."""
    return [suite.model_dump(mode="json") for suite in registry.suites().values()]


def list_backbones() -> Listing:
    """The short names that `backbone` accepts, with the weights that each stands for."""
    return [
        {
            "name": name,
            "recorded_as": info.name,
            "pretraining": info.pretraining,
            "description": info.description,
        }
        for name, info in BACKBONES.items()
    ]
