"""A method's settings for one run, with the values that a sweep will try."""

from collections.abc import Callable, Mapping
from itertools import product
from typing import Any, NamedTuple

from clbench.errors import InputError
from clbench.protocol.settings import Settings, as_plain


class Configuration(NamedTuple):
    config: Settings
    sweep: Mapping[str, tuple[float, ...]]

    def plain(self) -> dict[str, Any]:
        return as_plain(self.config) | {key: list(values) for key, values in self.sweep.items()}

    def candidates(self) -> list[dict[str, float]]:
        return [dict(zip(self.sweep, values, strict=True)) for values in product(*self.sweep.values())]

    def at(self, candidate: Mapping[str, float]) -> "Configuration":
        return Configuration(self.config.model_copy(update=candidate), {})


def differences(chosen: Configuration, defaults: Callable[[], Configuration]) -> dict[str, Any]:
    try:
        usual = defaults().plain()
    except InputError:
        return chosen.plain()
    return {key: value for key, value in chosen.plain().items() if value != usual.get(key)}
