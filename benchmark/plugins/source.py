"""The files that make up a method: for its fingerprint, and to point an error at its own line."""

import ast
import json
import os
import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from importlib.util import decode_source
from pathlib import Path
from typing import Self

from clbench.errors import InputError, RunError
from clbench.files import atomic_path, fingerprint
from clbench.plugins.inputs import MAX_TEXT_BYTES, path_of
from clbench.plugins.registry import BUILT_IN_PACKAGE, built_in_folder
from clbench.results.store import SOURCE_FOLDER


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


@dataclass(frozen=True)
class Source:
    own_files: frozenset[Path] = frozenset()
    """A plug-in's files."""
    built_in_files: frozenset[Path] = frozenset()
    """Those that it names itself, without what they import in turn."""

    def __or__(self, other: "Source") -> "Source":
        return Source(self.own_files | other.own_files, self.built_in_files | other.built_in_files)

    @classmethod
    def of_plugin(cls, file: Path, packages: Mapping[str, Path]) -> "Source":
        own = source_files(file, packages)
        imported = (_imported_files(path, {BUILT_IN_PACKAGE: built_in_folder()}) for path in own)
        return cls(frozenset(own), frozenset().union(*imported) - own)

    @property
    def all_built_in_files(self) -> set[Path]:
        packages = {BUILT_IN_PACKAGE: built_in_folder()}
        return {found for file in self.built_in_files for found in source_files(file, packages)}


def source_fingerprint(files: Collection[Path]) -> str:
    """Independent of where the files lie, and of their comments and layout."""
    texts = (syntax_of(decode_source(file.read_bytes())) for file in files)
    return fingerprint(sorted(sha256(text.encode()).hexdigest() for text in texts))


def syntax_digest(content: bytes) -> str:
    try:
        return fingerprint(syntax_of(decode_source(content)))
    except (SyntaxError, ValueError):
        return sha256(content).hexdigest()


def syntax_of(text: str) -> str:
    try:
        return json.dumps(_plain_tree(ast.parse(text)), sort_keys=True)
    except SyntaxError:
        return text


def _plain_tree(node: object) -> object:
    """Unlike `ast.dump`, this is the same on every Python: later ones add fields, which stay empty."""
    if isinstance(node, list):
        return [_plain_tree(item) for item in node if not _does_nothing(item)]
    if isinstance(node, ast.JoinedStr):
        node.values = [
            part for part in node.values if not (isinstance(part, ast.Constant) and not part.value)
        ]
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = {name: _plain_tree(value) for name, value in ast.iter_fields(node) if value is not None}
    return [type(node).__name__, {name: value for name, value in fields.items() if value != []}]


def _does_nothing(node: object) -> bool:
    """A docstring, or the `pass` that it replaces."""
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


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


@dataclass(frozen=True)
class Code:
    files: Mapping[str, bytes] = field(default_factory=dict)
    """By their paths below `root`."""
    root: str = ""
    main: str = ""
    """The file that defines the method; empty for one that is installed."""
    attribute: str = ""
    module: str = ""
    """Of a method that was given as a class."""

    @classmethod
    def of(cls, files: Collection[Path], main: Path | None, attribute: str, module: str = "") -> Self:
        if not files:
            return cls()
        root = Path(os.path.commonpath([file.parent for file in files]))
        contents = {file.relative_to(root).as_posix(): file.read_bytes() for file in sorted(files)}
        name = main.resolve().relative_to(root).as_posix() if main else ""
        return cls(contents, str(root), name, attribute, module)

    @property
    def digests(self) -> dict[str, str]:
        """Comments and layout do not count."""
        return {name: syntax_digest(content) for name, content in self.files.items()}

    def copy_to(self, run: Path, inputs: Iterable[str]) -> dict[str, bytes]:
        """With those of its inputs that are small files in its folder. Returns what it has written."""
        root, files = Path(self.root), dict(self.files)
        for path in (path_of(name, root) for name in inputs if self.files):
            if path.is_relative_to(root) and path.is_file() and path.stat().st_size <= MAX_TEXT_BYTES:
                files[path.relative_to(root).as_posix()] = path.read_bytes()
        for name, content in files.items():
            with atomic_path(run / SOURCE_FOLDER / name) as temporary:
                temporary.write_bytes(content)
        return files
