"""Read a pickle without importing or calling anything that it names.

Every class and function becomes a `Record` of how it would have been called, NumPy's included, since
NumPy's own constructors trust their arguments. `as_array` and `as_mapping` then read the records as data.
"""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np


class Record:
    module: ClassVar[str] = ""
    global_name: ClassVar[str] = ""
    fields: ClassVar[tuple[str, ...]] = ()
    """The names of `args`, for a named tuple whose definition the pickle holds."""

    args: tuple[Any, ...]
    entries: dict[Any, Any]
    state: Any = None

    def __new__(cls, *args: Any, **_: Any) -> Self:
        record = super().__new__(cls)
        record.args, record.entries = args, {}
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.entries[len(self.entries)] = value


def _record_class(name: str, fields: Any = (), module: str = "") -> type[Record]:
    return type("Record", (Record,), {"global_name": str(name), "fields": tuple(fields), "module": module})


class _InertUnpickler(pickle.Unpickler):
    """Hands out a new object each time, since a pickle can set attributes on whatever it is given."""

    def find_class(self, module: str, name: str) -> Any:
        match module.partition(".")[0], name:
            case "_codecs", "encode":  # protocol 2 writes bytes as Latin-1 text and this call
                return lambda text, _: text
            # dill pickles some classes as a call that makes them, and the result must again be a class.
            case "dill", "_create_namedtuple":
                return lambda class_name, fields, *_: _record_class(class_name, fields)
            case "dill", "_load_type":
                return lambda class_name: _record_class(class_name)
            case "dill", "_create_type":
                return lambda _metaclass, class_name, *_: _record_class(class_name)
        return _record_class(name, module=module)


def load_inert(path: Path) -> Any:
    with path.open("rb") as file:
        return _InertUnpickler(file, encoding="latin1").load()


def as_mapping(value: Any) -> Mapping[Any, Any]:
    """The contents of a dict, a named tuple, a wrapper around a dict or a plain object; else nothing."""
    if isinstance(value, dict):
        return value
    if not isinstance(value, Record):
        return {}
    if value.fields:
        return dict(zip(value.fields, value.args, strict=True))
    if len(value.args) == 1:  # Haiku's FlatMap, FlatMapping and frozendict
        return as_mapping(value.args[0])
    return value.entries or as_mapping(value.state)


def as_array(value: Any) -> np.ndarray:
    """The array of bytes or floating-point numbers that NumPy, dill or JAX would have rebuilt."""
    match value:
        case Record(global_name="_reconstruct", state=(_, shape, dtype, fortran, data)):
            pass
        case Record(global_name="_create_array" | "_reconstruct_array", args=(_, _, state, *_)):  # dill, JAX
            _, shape, dtype, fortran, data = state
        case Record(global_name="_frombuffer", args=(data, dtype, shape, order)):
            fortran = order == "F"
        case _:
            found = getattr(value, "global_name", type(value).__name__)
            raise ValueError(f"expected an array, found {found}")
    code, byte_order = dtype.args[0], dtype.state[1]
    if code not in ("u1", "f2", "f4", "f8") or byte_order not in ("|", "<", ">"):
        raise ValueError(f"expected bytes or floating-point numbers, found the type {code!r}")
    raw = data.encode("latin1") if isinstance(data, str) else data
    return np.frombuffer(raw, byte_order + code).reshape(shape, order="F" if fortran else "C")
