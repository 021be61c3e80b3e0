"""The cache's file format: one byte string per image, then a table of them, then a footer."""

import logging
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest as checksum

from clbench.errors import InputError
from clbench.files import atomic_path, cache_dir, fingerprint, remove_leftovers

_VERSION = b"clbpack2"  # Change it with the format, and with any change to how images are decoded.
_FOOTER = struct.Struct("<qqQ8s")  # bytes of content, entries, checksum of the table, version
_ROW = struct.Struct("<qqiii32sQ")
_TABLE = np.dtype(
    [
        ("start", "<i8"),
        ("end", "<i8"),
        ("height", "<i4"),
        ("width", "<i4"),
        ("label", "<i4"),
        ("digest", "u1", 32),
        ("checksum", "<u8"),
    ]
)

_log = logging.getLogger(__name__)


class Entry(NamedTuple):
    content: bytes
    label: int
    digest: bytes
    height: int = 0
    width: int = 0


Entries = Callable[[], Iterable[Entry]]


class Pack:
    """A memory-mapped pack. Raises ValueError if its table is damaged.

    An image is checked when it is first read, so a run pays only for those it uses.
    """

    def __init__(self, path: Path, entries: Entries | None = None) -> None:
        self.path, self._entries = path, entries
        self._bytes = np.asarray(np.memmap(path, dtype=np.uint8, mode="r"))
        footer = self._bytes[-_FOOTER.size :].tobytes().rjust(_FOOTER.size)
        size, count, expected, version = _FOOTER.unpack(footer)
        table = self._bytes[size : -_FOOTER.size]
        if (version, len(table), checksum(table.data)) != (_VERSION, count * _ROW.size, expected):
            raise ValueError(f"{path} is damaged")
        self.table = table.view(_TABLE).copy()
        self._checked = np.zeros(count, dtype=bool)

    def content(self, row: int) -> NDArray[np.uint8]:
        if not (self._checked[row] or self.is_sound(row)):
            self._mend(row)
        self._checked[row] = True
        return self._stored(row)

    def is_sound(self, row: int) -> bool:
        return checksum(self._stored(row).data) == int(self.table["checksum"][row])

    def _stored(self, row: int) -> NDArray[np.uint8]:
        return self._bytes[self.table["start"][row] : self.table["end"][row]]

    def _mend(self, row: int) -> None:
        with exclusive(self.path.parent):
            # Another process or thread may have been first.
            pack = open_pack(self.path)
            if self._entries and not (pack and pack.is_sound(row)):
                pack = _built(self.path, self._entries)
        if not (pack and pack.is_sound(row) and pack.table.tobytes() == self.table.tobytes()):
            raise InputError(f"The images behind {self.path} changed during the run. Run the command again.")
        self._bytes = pack._bytes

    def __reduce__(self) -> tuple[type["Pack"], tuple[Path]]:
        # Worker processes map the file again instead of receiving a copy of it.
        return Pack, (self.path,)


def pack_path(identity: object, stamp: object) -> Path:
    """`identity` says what is cached; `stamp` changes whenever its source does."""
    return (
        cache_dir()
        / "images"
        / fingerprint(identity)[:24]
        / f"{fingerprint([stamp, _VERSION.hex()])[:24]}.pack"
    )


def open_pack(path: Path, entries: Entries | None = None) -> Pack | None:
    try:
        return Pack(path, entries)
    except (OSError, ValueError):
        return None


def cached_pack(path: Path, entries: Entries) -> Pack:
    """Open the pack, building it first if no process has."""
    if pack := open_pack(path, entries):
        return pack
    with exclusive(path.parent):
        return open_pack(path, entries) or _built(path, entries)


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


def _built(path: Path, entries: Entries) -> Pack:
    if path.exists():
        _log.warning("The cache file %s is damaged, so it is made again.", path)
    for outdated in path.parent.glob(f"*{path.suffix}"):
        outdated.unlink()
    remove_leftovers(path.parent)
    table, size = bytearray(), 0
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        for content, label, digest, height, width in entries():
            start, size = size, size + file.write(content)
            table += _ROW.pack(start, size, height, width, label, digest, checksum(content))
        file.write(table)
        file.write(_FOOTER.pack(size, len(table) // _ROW.size, checksum(table), _VERSION))
    return Pack(path, entries)
