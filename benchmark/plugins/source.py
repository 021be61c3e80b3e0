"""The files that make up a method: for its fingerprint, and to point an error at its own line."""

import ast
import hashlib
import traceback
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import decode_source
from pathlib import Path

from clbench.errors import InputError, RunError
from clbench.files import fingerprint


def source_files(file: Path, packages: Mapping[str, Path]) -> set[Path]:
    """`file` and all that it imports, directly or not, from `packages`.

    `packages` maps an import prefix to its folder; the prefix "" stands for a plug-in's neighbours.
    """
    found: set[Path] = set()
    waiting = [file.resolve()]
    while waiting:
        path = waiting.pop()
        if path not in found and path.suffix == ".py":
            found.add(path)
            waiting.extend(_imported_files(path, packages))
    return found


def _imported_files(path: Path, packages: Mapping[str, Path]) -> Iterator[Path]:
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError:
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names, places = [alias.name for alias in node.names], packages
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
            places = {"": path.parents[node.level - 1]} if node.level else packages
        else:
            continue
        for name in names:
            for prefix, folder in places.items():
                if not prefix or name.startswith(f"{prefix}."):
                    yield from _files_along(folder, name.removeprefix(prefix).strip(".").split("."))


def _files_along(folder: Path, parts: list[str]) -> Iterator[Path]:
    for part in parts:
        candidates = (folder / f"{part}.py", folder / part / "__init__.py")
        yield from (path.resolve() for path in candidates if path.is_file())
        folder /= part


def source_fingerprint(files: Iterable[Path]) -> str:
    """Independent of where the files lie and of their line endings."""
    return fingerprint(sorted(map(source_digest, files)))


def source_digest(file: Path) -> str:
    return hashlib.sha256(decode_source(file.read_bytes()).encode()).hexdigest()


def explain(error: BaseException, own_files: Iterable[Path]) -> str:
    """The error in one line, followed by the last line of the method's own code that led to it."""
    if isinstance(error, SyntaxError):
        return f"SyntaxError: {error.msg}\n  {error.filename}:{error.lineno}: {(error.text or '').strip()}"
    ours = isinstance(error, InputError | RunError)
    message = str(error) if ours else f"{type(error).__name__}: {error}"
    message = " ".join([message, *getattr(error, "__notes__", [])])
    files = set(own_files)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if Path(frame.filename).resolve() in files:
            return f"{message}\n  {frame.filename}:{frame.lineno}: {frame.line}"
    return message
