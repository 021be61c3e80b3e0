"""The files that a plug-in reads. They decide its result as much as its source does."""

import json
import os
import site
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from hashlib import sha256
from pathlib import Path
from types import FrameType
from typing import Any

from clbench.files import cache_dir, file_digest, write_text

INPUTS_FILE = "inputs.json"
VALUE = "the value of "
"""Starts the name of an input that is a variable, and no file."""
MAX_TEXT_BYTES = 5_000_000

Inputs = dict[str, str]
"""Digests by name. A file goes by its path from the plug-in's folder, or with ./ from the working folder."""


@dataclass
class _Watcher:
    code_files: Collection[str]
    root: Path
    on_change: Callable[[Inputs], None]
    ignored: tuple[str, ...]
    read: Inputs = field(default_factory=dict)
    written: set[str] = field(default_factory=set)

    def opened(self, path: str, flags: int) -> None:
        whole = Path(path).absolute()
        if whole.suffix in (".py", ".pyc") or str(whole).startswith(self.ignored):
            return
        name = _name_of(Path(path), self.root)
        if flags & (os.O_WRONLY | os.O_RDWR):
            # Its own log or cache is no input.
            self.written.add(name)
            if self.read.pop(name, None):
                self.on_change(self.read)
        elif name not in self.read and name not in self.written and whole.is_file():
            self.read[name] = digest_of(whole)
            self.on_change(self.read)

    def is_caller(self, frame: FrameType | None) -> bool:
        """Whether the plug-in opens the file, perhaps through a library. The harness does not count."""
        while frame and frame.f_code.co_filename not in self.code_files:
            if frame.f_globals.get("__name__", "").startswith(("clbench.", "importlib.")):
                return False
            frame = frame.f_back
        return frame is not None


_watchers: list[_Watcher] = []


@contextmanager
def watching(
    code_files: Collection[str],
    root: Path,
    on_change: Callable[[Inputs], None] = lambda _: None,
    ignored: Collection[Path] = (),
) -> Iterator[Inputs]:
    """Gives the files that code from `code_files` has read so far."""
    folders = (*_library_folders(), cache_dir(), *ignored)
    watcher = _Watcher(
        code_files, root, on_change, tuple(f"{Path(each).absolute()}{os.sep}" for each in folders)
    )
    _listen()
    _watchers.append(watcher)
    try:
        yield watcher.read
    finally:
        _watchers.pop()


@cache
def _listen() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not _watchers or isinstance(arguments[0], int):
            return
        if _watchers[-1].is_caller(sys._getframe(1)):
            with suppress(OSError, TypeError, ValueError):
                _watchers[-1].opened(os.fsdecode(arguments[0]), arguments[2])

    sys.addaudithook(hook)


@cache
def _library_folders() -> tuple[str | Path, ...]:
    moved = filter(None, map(os.environ.get, ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "XDG_CACHE_HOME")))
    downloads = [str(Path.home() / ".cache"), *moved]
    libraries = [str(Path(os.__file__).parent), *site.getsitepackages(), site.getusersitepackages()]
    return (*libraries, *downloads, "/dev", "/etc", "/proc", "/sys", "/usr/share")


def _name_of(path: Path, root: Path) -> str:
    if not path.is_absolute():
        return f"./{path.as_posix()}"
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


def path_of(name: str, root: Path) -> Path:
    return Path(os.path.normpath(Path(name).absolute() if name.startswith("./") else root / name))


def digest_of(path: Path) -> str:
    """git may give a text file other line endings."""
    try:
        if (status := path.stat()).st_size > MAX_TEXT_BYTES:
            return _large_digest(path, status.st_size, status.st_ctime_ns)
        return sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    except OSError:
        return "missing"


@cache
def _large_digest(path: Path, *_stamp: int) -> str:
    return file_digest(path)


def changed(recorded: Mapping[str, str], root: Path, values: Mapping[str, str]) -> Inputs:
    """Those that are no longer as recorded, with their present digests."""
    now = {
        name: values.get(name, digest) if name.startswith(VALUE) else digest_of(path_of(name, root))
        for name, digest in recorded.items()
    }
    return {name: digest for name, digest in now.items() if digest != recorded[name]}


def read_inputs(run: Path) -> Inputs:
    try:
        return dict(json.loads((run / INPUTS_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def write_inputs(run: Path, inputs: Mapping[str, str]) -> None:
    if inputs != read_inputs(run):
        write_text(run / INPUTS_FILE, json.dumps(inputs, indent=1))
