"""Readers of the text and MATLAB files in which data sets list their labels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from clbench.data.folders import image_files
from clbench.data.splits import FileSplit, LabelledFile
from clbench.errors import InputError
from clbench.files import read_text

Row = TypeVar("Row")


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
