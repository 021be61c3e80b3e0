"""What a method's class must declare. `clbench check` goes further, and trains it."""

from inspect import isclass
from typing import Any

from clbench.errors import InputError
from clbench.learning.method import Method, Need
from clbench.protocol.access import Sees, StartsFrom
from clbench.protocol.settings import Settings, setting_fields


def check_declarations(cls: Any, name: str) -> None:
    if not (isclass(cls) and issubclass(cls, Method)):
        raise InputError(f"{name} is not a subclass of clbench.Method. See `clbench new-method`.")
    if cls.learn is Method.learn:
        raise InputError(f"{name} must define learn(self, task).")
    if not (isclass(cls.Config) and issubclass(cls.Config, Settings)):
        raise InputError(f"The Config of {name} must be a subclass of clbench.Recipe or clbench.Settings.")
    if Need.BUDGET in cls.needs:
        if cls.sees not in tuple(Sees) or cls.starts_from not in (StartsFrom.PARENT, StartsFrom.RANDOM):
            raise InputError(
                f"{name} is a pretraining strategy, so `sees` must be Sees.CURRENT (B), SO_FAR (A and B) or "
                "PREVIOUS_STAGE (A), and `starts_from` StartsFrom.PARENT (stage A) or RANDOM."
            )
        if cls.needs & {Need.MEMORY, Need.HISTORY}:
            raise InputError(
                f"{name} is a pretraining strategy, and stage A fills no memory. To replay A, declare "
                "`sees = Sees.SO_FAR` and choose images with task.select."
            )
    elif cls.sees not in (Sees.CURRENT, Sees.SO_FAR, Sees.ALL) or cls.starts_from not in (
        StartsFrom.PRETRAINED,
        StartsFrom.RANDOM,
    ):
        raise InputError(
            f"In {name}, `sees` must be Sees.CURRENT, SO_FAR or ALL, and `starts_from` StartsFrom.PRETRAINED "
            "or RANDOM. A pretraining strategy has more choices, and declares Need.BUDGET."
        )
    if Need.MEMORY in cls.needs and "memory_size" not in setting_fields(cls.Config):
        raise InputError(
            f"{name} needs memory, so its Config must have `memory_size: int`, the most images kept."
        )
