"""A plug-in's files as they were when it was loaded. Each of its runs keeps a copy."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from clbench.files import atomic_path
from clbench.plugins.inputs import MAX_TEXT_BYTES, path_of
from clbench.plugins.source import syntax_digest
from clbench.results.store import SOURCE_FOLDER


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
