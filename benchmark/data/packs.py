"""The cache's file format: one byte string per image, then a table of them, then a footer."""

import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from clbench.errors import InputError
from clbench.files import atomic_path, cache_dir, fingerprint

_VERSION = b"clbpack1"  # Change it with the format, and with any change to how images are decoded.
_FOOTER = struct.Struct("<qq8s")  # bytes of content, entries, version
_ROW = struct.Struct("<qqiii32s")
_TABLE = np.dtype(
    [
        ("start", "<i8"),
        ("end", "<i8"),
        ("height", "<i4"),
        ("width", "<i4"),
        ("label", "<i4"),
        ("digest", "u1", 32),
    ]
)


class Entry(NamedTuple):
    content: bytes
    label: int
    digest: bytes
    height: int = 0
    width: int = 0


class Pack:
    """A memory-mapped pack. Raises ValueError if the file is not whole."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._bytes = np.asarray(np.memmap(path, dtype=np.uint8, mode="r"))
        size, count, version = _FOOTER.unpack(self._bytes[-_FOOTER.size :].tobytes().rjust(_FOOTER.size))
        if version != _VERSION or len(self._bytes) != size + count * _ROW.size + _FOOTER.size:
            raise ValueError(f"{path} is incomplete")
        self.table = self._bytes[size : -_FOOTER.size].view(_TABLE)

    def content(self, row: int) -> NDArray[np.uint8]:
        return self._bytes[self.table["start"][row] : self.table["end"][row]]

    def __reduce__(self) -> tuple[type["Pack"], tuple[Path]]:
        # Worker processes map the file again instead of receiving a copy of it.
        return Pack, (self.path,)


def pack_path(identity: object, stamp: object) -> Path:
    """`identity` says what is cached; `stamp` changes whenever its source does."""
    return cache_dir() / "images" / fingerprint(identity)[:24] / f"{fingerprint(stamp)[:24]}.pack"


def open_pack(path: Path) -> Pack | None:
    try:
        return Pack(path)
    except (OSError, ValueError):
        return None


def cached_pack(path: Path, entries: Callable[[], Iterable[Entry]]) -> Pack:
    """Open the pack, building it first if no process has."""
    if pack := open_pack(path):
        return pack
    with exclusive(path.parent):
        if pack := open_pack(path):
            return pack
        # What else lies here is an outdated pack, or the remains of a killed build.
        for stale in (*path.parent.glob("*.pack"), *path.parent.glob(".*.tmp")):
            stale.unlink()
        path.parent.mkdir(exist_ok=True)
        _write(path, entries())
        return Pack(path)


@contextmanager
def exclusive(target: Path) -> Iterator[None]:
    """Hold the lock for writing `target`, and explain a full or read-only disk."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(f".{target.name}.lock")):
            yield
    except OSError as error:
        raise InputError(
            f"Cannot write {target}: {error}. Free some space there, or choose another folder "
            "(CLBENCH_CACHE for the cache, --data-root for downloads)."
        ) from error


def _write(path: Path, entries: Iterable[Entry]) -> None:
    table = bytearray()
    size = 0
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        for entry in entries:
            start, size = size, size + file.write(entry.content)
            table += _ROW.pack(start, size, entry.height, entry.width, entry.label, entry.digest)
        file.write(table)
        file.write(_FOOTER.pack(size, len(table) // _ROW.size, _VERSION))
