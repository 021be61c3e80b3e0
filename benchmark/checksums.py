"""A checksum inside each safetensors file that we write. The format has none, so damage would load."""

import re
from pathlib import Path
from typing import BinaryIO

from xxhash import xxh3_64

_BLANK = b"0" * 16
UNSEALED = {"xxh3": _BLANK.decode()}
"""The metadata in which `seal` fills in the checksum. It is that of the file with this value."""

_FIELD = re.compile(rb'(?<="xxh3":").{16}', re.DOTALL)
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit
_CHUNK_BYTES = 1 << 20


def seal(path: Path) -> None:
    with path.open("rb+") as file:
        field = _field(file)
        assert field is not None
        checksum = _checksum(file, field)
        file.seek(field.start())
        file.write(checksum)


def require_sound(path: Path, *, sealed: bool = False) -> None:
    """Raises ValueError. A file of the first release has no checksum, and passes unless `sealed`."""
    with path.open("rb") as file:
        field = _field(file)
        if field[0] != _checksum(file, field) if field else sealed:
            raise ValueError("its checksum does not match")


def _field(file: BinaryIO) -> re.Match[bytes] | None:
    length = file.read(8)
    size = int.from_bytes(length, "little")
    return _FIELD.search(length + file.read(size)) if size <= _MAX_HEADER_BYTES else None


def _checksum(file: BinaryIO, field: re.Match[bytes]) -> bytes:
    hasher = xxh3_64(field.string[: field.start()] + _BLANK + field.string[field.end() :])
    while chunk := file.read(_CHUNK_BYTES):
        hasher.update(chunk)
    return hasher.hexdigest().encode()
