"""Reading text, atomic writes, fingerprints and default folders."""

import codecs
import hashlib
import json
import logging
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path, user_data_path

from clbench.errors import InputError

WINDOWS_RETRIES = 50
MAX_TEXT_BYTES = 50_000_000

_log = logging.getLogger(__name__)


def cache_dir() -> Path:
    """Where decoded images, features and downloaded weights go. All of it can be rebuilt."""
    return Path(os.environ.get("CLBENCH_CACHE") or user_cache_path("clbench")).expanduser()


def data_root(given: str | Path | None = None) -> Path:
    """The folder that holds the data sets: the one given, else CLBENCH_DATA, else the default."""
    return Path(given or os.environ.get("CLBENCH_DATA") or default_data_root()).expanduser()


def default_data_root() -> Path:
    """Outside the cache, because what was fetched by hand must outlive that."""
    return user_data_path("clbench") / "data"


def unreadable(path: str | Path, error: OSError) -> InputError:
    return InputError(
        f"Cannot read {path}: {error.strerror or error}. Check the path and permissions, or restore it."
    )


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from None


def of_modest_size(path: Path, limit: int) -> Path:
    if path.is_file() and (size := path.stat().st_size) > limit:
        raise InputError(
            f"{path} is oversized: {size:,} bytes, and {limit:,} are allowed. Shorten or remove it."
        )
    return path


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """A user's text file, in any encoding that Excel and Notepad save. All line ends become newlines."""
    content = read_bytes(of_modest_size(path, limit))
    # The libraries that guess an encoding take some short UTF-8 files for Windows-1252.
    try:
        text = content.decode("utf-16" if content[:2] in (codecs.BOM_LE, codecs.BOM_BE) else "utf-8-sig")
    except UnicodeDecodeError:
        # Bytes without a letter stay distinct, or two names could become one.
        text = content.decode("cp1252", errors="backslashreplace")
        _log.warning(
            "%s is not UTF-8, so Windows-1252 is assumed. If names look wrong, save it as UTF-8.", path
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def atomic_path(target: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that replaces `target` only once it is whole and, if `durable`, on disk."""
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        temporary.touch()
        usual_mode = temporary.stat().st_mode
        yield temporary
        # safetensors puts a file of its own in its place, which only its owner may read.
        with suppress(OSError):  # Some network and FAT file systems have no modes.
            temporary.chmod(usual_mode)
        if durable:
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
        _replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def remove_leftovers(folder: Path, older_than: float = 0) -> None:
    """The temporary files that a kill left. Hold the folder's lock, or give an age in seconds."""
    for path in (*folder.glob(".*.????????.tmp"), *folder.glob(".tmp??????")):
        with suppress(OSError):
            if not older_than or time.time() - path.stat().st_mtime > older_than:
                path.unlink()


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
