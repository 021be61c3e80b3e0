"""Reading text, atomic writes, fingerprints and default folders."""

import codecs
import hashlib
import io
import json
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

from clbench.errors import InputError

WINDOWS_RETRIES = 50


def cache_dir() -> Path:
    """Where decoded images, features and downloaded weights go. All of it can be rebuilt."""
    return Path(os.environ.get("CLBENCH_CACHE") or user_cache_path("clbench")).expanduser()


def data_root(given: str | Path | None = None) -> Path:
    """The folder that holds the data sets: the one given, else CLBENCH_DATA, else one in the cache."""
    return Path(given or os.environ.get("CLBENCH_DATA") or cache_dir() / "data").expanduser()


def unreadable(path: str | Path, error: OSError) -> InputError:
    return InputError(
        f"Cannot read {path}: {error.strerror or error}. Check the path and permissions, or restore it."
    )


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from None


def read_text(path: Path) -> str:
    """A user's text file, in any encoding that Excel and Notepad save. All line ends become newlines."""
    content = read_bytes(path)
    # The libraries that guess an encoding take some short UTF-8 files for Windows-1252.
    try:
        text = content.decode("utf-16" if content[:2] in (codecs.BOM_LE, codecs.BOM_BE) else "utf-8-sig")
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")
    return io.StringIO(text, newline=None).read()


@contextmanager
def atomic_path(target: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that replaces `target` only once it is whole and, if `durable`, on disk."""
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield temporary
        if durable:
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
        _replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def _replace(source: Path, target: Path) -> None:
    # Windows refuses for as long as another process has the target open.
    for _ in range(WINDOWS_RETRIES if os.name == "nt" else 0):
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(0.1)
    source.replace(target)


def write_text(target: Path, text: str, *, durable: bool = True) -> None:
    with atomic_path(target, durable=durable) as temporary:
        temporary.write_text(text, encoding="utf-8")


def file_digest(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def fingerprint(value: object) -> str:
    """SHA-256 of plain data, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
