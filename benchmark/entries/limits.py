"""How large an entry may be. Sizes are checked before anything is read, so one entry cannot stop a site."""

import zipfile
from itertools import islice
from pathlib import Path

from clbench.errors import InputError
from clbench.results.schema import Result
from clbench.results.store import PREDICTIONS_FILE

MAX_FILES = 10_000
MAX_BYTES = {"": 200_000_000, ".json": 20_000_000, ".py": 1_000_000}
"""Of all of an entry's files whose names end like this."""
MAX_TASKS = 1_000
MAX_CLASSES = 50_000
# ImageNet in 400 tasks, or DomainNet's 177,000 test images in 100.
MAX_TEST_IMAGES, MAX_PREDICTIONS = 500_000, 20_000_000
MAX_PREDICTIONS_OF_AN_ENTRY = 1_000_000_000
_BYTES_OF_A_LABEL, _BYTES_OF_HEADERS = 8, 1_000


def require_modest_files(folder: Path) -> None:
    paths = [folder, *islice(folder.rglob("*"), MAX_FILES)]
    if len(paths) > MAX_FILES:
        raise InputError(f"{folder} is oversized: more than {MAX_FILES:,} files and folders. Divide it.")
    for path in paths:
        if path.is_symlink() or not (path.is_file() or path.is_dir()):
            raise InputError(f"{path} is a link or a device. An entry holds plain files only.")
    for ending, limit in MAX_BYTES.items():
        if sum(path.stat().st_size for path in paths if path.name.endswith(ending)) > limit:
            raise InputError(
                f"{folder} is oversized: its {ending or 'various'} files have more than {limit:,} bytes. "
                "Leave out weights and data, or divide it."
            )


def predictions_in(result: Result) -> int:
    return len(result.task_sizes) * sum(result.test_counts)


def excess_of(result: Result, folder: Path) -> str:
    """Empty if the run is within the limits, and its predictions are no larger than it says."""
    images = sum(result.test_counts)
    sizes = {
        "tasks": (len(result.task_sizes), MAX_TASKS),
        "classes": (max(len(result.class_order), sum(result.task_sizes)), MAX_CLASSES),
        "test images": (images, MAX_TEST_IMAGES),
        "predictions": (predictions_in(result), MAX_PREDICTIONS),
    }
    for kind, (count, limit) in sizes.items():
        if count > limit:
            return f"it is oversized: it has more than {limit:,} {kind}"
    limit = _BYTES_OF_A_LABEL * (images + predictions_in(result)) + _BYTES_OF_HEADERS
    # The file's own size first, because listing a million members takes long too.
    if (folder / PREDICTIONS_FILE).stat().st_size <= limit:
        with zipfile.ZipFile(folder / PREDICTIONS_FILE) as archive:
            if sum(member.file_size for member in archive.infolist()) <= limit:
                return ""
    return f"{PREDICTIONS_FILE} is oversized: it holds more than the run's test images"
