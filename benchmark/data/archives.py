"""Unpack official archives into the cache, leaving the folder that holds them untouched."""

import logging
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO

from clbench.data.cache import exclusive
from clbench.data.folders import is_litter
from clbench.data.splits import stamp_files
from clbench.errors import InputError
from clbench.files import cache_dir, file_digest, fingerprint, unreadable
from clbench.progress import progress_bar

Member = tuple[PurePosixPath, IO[bytes]]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Bundle:
    """Files that make a copy once they are unpacked side by side."""

    files: Mapping[str, str]
    """Each file's name, and the sub-folder that its content goes to."""
    only: str = ""
    """Unpack just what lies in a folder of this name."""
    md5: str = ""
    """Of a single file that users fetch by hand."""

    @classmethod
    def of(cls, *names: str, only: str = "") -> "Bundle":
        return cls(dict.fromkeys(names, ""), only)

    def lies_in(self, folder: Path) -> bool:
        return all((folder / name).is_file() for name in self.files)

    def unpack(self, folder: Path) -> Path:
        """Return the folder in the cache that holds the content."""
        key = fingerprint([stamp_files(folder / name for name in self.files), self.only])
        target = cache_dir() / "unpacked" / (key[:24] + self.md5[:8])
        if target.is_dir():
            return target
        with exclusive(target):
            if not target.is_dir():
                partial = target.with_name(f".{target.name}.partial")
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                try:
                    for name, subfolder in self.files.items():
                        if self.md5:
                            _check_md5(folder / name, self.md5)
                        _unpack(folder / name, partial / subfolder, self.only)
                    partial.rename(target)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
        return target


def _check_md5(archive: Path, expected: str) -> None:
    if (found := file_digest(archive, "md5")) != expected:
        raise InputError(
            f"The MD5 of {archive} is {found}, not {expected}: it is cut short, or another file. Download it "
            "again, or unpack it yourself to use it anyway."
        )


def _unpack(archive: Path, target: Path, only: str) -> None:
    _log.info("Unpacking %s into the cache, once", archive)
    try:
        file = archive.open("rb")
    except OSError as error:
        raise unreadable(archive, error) from None
    try:
        with file, progress_bar(f"Unpacking {archive.name}", archive.stat().st_size) as advance:
            done = 0
            for path, content in _members(archive.name, file, only):
                # Windows' rules are the stricter ones: they know both separators, and drives.
                if PureWindowsPath(path).anchor or ".." in PureWindowsPath(path).parts:
                    raise InputError(
                        f"{archive} would write outside its folder ({path}). Get the official one."
                    )
                if not any(map(is_litter, path.parts)):
                    (target / path).parent.mkdir(parents=True, exist_ok=True)
                    with (target / path).open("wb") as copy:
                        shutil.copyfileobj(content, copy)
                advance(file.tell() - done)
                done = file.tell()
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"The archive {archive} is damaged ({error}). Delete it and get it again.") from None


def _members(name: str, file: IO[bytes], only: str) -> Iterator[Member]:
    """Only regular files: links and devices are never made."""
    if name.endswith(".zip"):
        with zipfile.ZipFile(file) as archive:
            for info in archive.infolist():
                if not info.is_dir() and (not only or only in info.filename.split("/")):
                    with archive.open(info) as content:
                        path = PurePosixPath(info.filename)
                        # Caltech-101's zip file holds the archive that it was first published as.
                        inner = path.name == only and only.endswith(".tar.gz")
                        yield from _tar_members(content, path.parent) if inner else [(path, content)]
    elif name.endswith((".tar", ".tgz", ".tar.gz")):
        yield from _tar_members(file, PurePosixPath())
    else:
        yield PurePosixPath(name), file


def _tar_members(file: IO[bytes], prefix: PurePosixPath) -> Iterator[Member]:
    with tarfile.open(fileobj=file, mode="r|*") as archive:
        for info in archive:
            if info.isreg() and (content := archive.extractfile(info)):
                path = prefix / info.name
                # ImageNet's training archive holds one more archive for each class.
                if path.suffix == ".tar" and not prefix.parts:
                    yield from _tar_members(content, path.with_suffix(""))
                else:
                    yield path, content
