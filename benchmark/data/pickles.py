"""Read CIFAR's pickles without importing or calling anything that they name."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from clbench.errors import InputError


class _ByteArray:
    """Stands in for a NumPy array, and keeps only its bytes."""

    def __init__(self, *_: object) -> None:
        self.content = b""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, fortran_order, self.content = state
        if fortran_order:
            raise ValueError("an array is in column order")


class _ByteType:
    """Stands in for its dtype."""

    def __init__(self, name: object, *_: object) -> None:
        if name not in ("u1", b"u1"):
            raise ValueError(f"an array holds {name!r} instead of bytes")

    def __setstate__(self, _: object) -> None:
        """A single byte has no byte order to restore."""


def _array_from_buffer(content: bytes, dtype: object, shape: object, order: str, *_: object) -> _ByteArray:
    array = _ByteArray()
    array.__setstate__((order != "C", content))
    return array


def _latin1_bytes(text: str, _: object) -> bytes:
    return text.encode("latin1")


# The last two appear when Python 3 has saved the files again.
_STAND_INS: dict[tuple[str, str], Callable[..., object]] = {
    ("numpy", "ndarray"): _ByteArray,
    ("numpy", "dtype"): _ByteType,
    ("numpy.core.multiarray", "_reconstruct"): _ByteArray,
    ("numpy.core.numeric", "_frombuffer"): _array_from_buffer,
    ("_codecs", "encode"): _latin1_bytes,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stand_in = _STAND_INS.get((module.replace("._core.", ".core."), name))
        if stand_in is None:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which a data file may not")
        # A fresh wrapper, since a pickle can set attributes on whatever it is handed.
        return lambda *arguments: stand_in(*arguments)


@contextmanager
def pickled_dict(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the file's dictionary. An entry that the block finds lacking or wrong is blamed on the file."""
    try:
        with path.open("rb") as file:
            content = _Unpickler(file, encoding="bytes").load()
        yield {key.decode() if isinstance(key, bytes) else key: value for key, value in content.items()}
    except Exception as error:  # A damaged pickle can fail in any way.
        raise InputError(
            f"{path} is not a CIFAR-100 file ({type(error).__name__}: {error}). "
            "Delete this copy and fetch it again."
        ) from None
