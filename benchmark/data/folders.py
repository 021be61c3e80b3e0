"""Lists the files of a data set, from its folders or from its text and MATLAB files."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from clbench.data.classes import some_of
from clbench.data.splits import FileSplit, LabelledFile
from clbench.errors import InputError
from clbench.files import read_text, unreadable

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".heic", ".heif"),
)
TRAIN_NAMES = ("train", "training")
VAL_NAMES = ("val", "valid", "validation")
TEST_NAMES = ("test", "testing")
SPLIT_OF = {name: names[0] for names in (TRAIN_NAMES, VAL_NAMES, TEST_NAMES) for name in names}
# More than any data set has classes, and far fewer than a flat folder has images.
ENTRIES_TO_RECOGNISE = 2_500
_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}

HIDDEN = "hidden files and folders, and those of the operating system"


Row = TypeVar("Row")

log = logging.getLogger(__name__)


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def entries(folder: str | Path, limit: int | None = None) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as listing:
            found = [entry for entry in islice(listing, limit) if not is_litter(entry.name)]
    except OSError as error:
        raise unreadable(folder, error) from error
    return sorted(found, key=lambda entry: entry.name)


def subfolders(folder: Path, limit: int | None = None) -> list[Path]:
    return [Path(entry) for entry in entries(folder, limit) if entry.is_dir()]


def split_folders(folder: Path, names: Sequence[str]) -> list[Path]:
    """Those of the named sub-folders that exist, in the order of `names`."""
    found = []
    for name in names:
        spellings = (folder / spelling for spelling in (name, name.title(), name.upper()))
        found += list(islice(filter(Path.is_dir, spellings), 1))
    return found


def image_files(folder: str | Path, ancestors: frozenset[str] = frozenset()) -> Iterator[str]:
    """All images at any depth. Links are followed, but not in circles."""
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    for entry in entries(folder):
        if entry.is_dir():
            yield from image_files(entry.path, ancestors | {real})
        elif is_image_name(entry.name):
            yield entry.path


def class_files(folder: Path, labels: Mapping[str, int]) -> list[LabelledFile]:
    """The images in the sub-folders that `labels` names."""
    files: list[LabelledFile] = []
    empty = []
    for name, label in labels.items():
        before = len(files)
        files += ((path, label) for path in image_files(folder / name))
        if len(files) == before:
            empty.append(name)
    if empty:
        raise InputError(f"Empty class in {folder}: {some_of(empty)}. Add images, or remove the folder.")
    return files


class LeftOut(defaultdict[str, list[str]]):
    """The names of what is not used, under a description of their kind."""

    def __init__(self) -> None:
        super().__init__(list)

    def report(self) -> None:
        for kind, names in self.items():
            if names:
                level = logging.INFO if kind == HIDDEN else logging.WARNING
                log.log(level, "Left out %s (%s): %s.", kind, f"{len(names):,}", some_of(names))


def read_lines(path: Path, parse: Callable[[str], Row], expected: str) -> list[Row]:
    """Parse each line that is not blank. `parse` raises ValueError or LookupError on a bad one."""
    rows = []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if line.strip():
            try:
                rows.append(parse(line.strip()))
            except (ValueError, LookupError):
                raise InputError(
                    f"Line {number} of {path} should hold {expected}, but is {line[:80]!r}. "
                    "Restore the original file."
                ) from None
    return rows


def checked_label(value: Any, classes: int, first: int = 0) -> int:
    """The label, counted from 0, of a class that a file counts from `first`."""
    if not 0 <= int(value) - first < classes:
        raise ValueError(f"class {value} is not between {first} and {classes + first - 1}")
    return int(value) - first


def path_list_split(listing: Path, base: Path, classes: int) -> FileSplit:
    """Lines of a path below `base`, a space and a label counted from 0."""

    def parse(line: str) -> LabelledFile:
        path, label = line.rsplit(maxsplit=1)
        return f"{base}/{path}", checked_label(label, classes)

    expected = f"a path and a label from 0 to {classes - 1}"
    return FileSplit(str(listing), lambda: read_lines(listing, parse, expected))


@contextmanager
def matlab_records(path: Path, variable: str) -> Iterator[Sequence[Any]]:
    """Yield a variable's records. A field that the block finds lacking or wrong is blamed on the file."""
    import numpy as np
    from scipy.io import loadmat

    advice = "Replace it with the official file of that name."
    try:
        records = np.atleast_1d(loadmat(path, squeeze_me=True, variable_names=[variable])[variable])
    except Exception as error:  # SciPy's reader fails in many ways on a damaged file.
        raise InputError(f"Cannot read {variable!r} from {path} ({error}). {advice}") from None
    try:
        yield list(records)
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} does not hold the expected {variable} ({error}). {advice}") from None


def label_by_name(folder: Path, labels: Mapping[str, int], listing: Path) -> list[LabelledFile]:
    """The images below `folder`, with the labels that `listing` gives to their names less the suffix."""
    files = []
    for path in image_files(folder):
        if (name := Path(path).stem) not in labels:
            raise InputError(f"{listing} has no label for {path}. Remove the image, or restore the list.")
        files.append((path, labels[name]))
    return files
