"""Look below a folder for copies of a data set, by layout and content."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path

from clbench.data.dataset import Dataset
from clbench.data.folders import ENTRIES_TO_RECOGNISE, TEST_NAMES, TRAIN_NAMES, VAL_NAMES, subfolders
from clbench.data.source import Source
from clbench.errors import InputError
from clbench.files import unreadable

MAX_DEPTH = 5
MAX_FOLDERS = 1_000
# A folder with more sub-folders than this holds classes rather than data sets.
MAX_UNNAMED_SUBFOLDERS = 40
_PARTS_OF_A_COPY = {*TRAIN_NAMES, *VAL_NAMES, *TEST_NAMES, "images"}


def best_copy(source: Source, roots: Sequence[Path]) -> Dataset | None:
    """The first canonical copy, else the first usable one. Raises if there are only broken ones."""
    search = _Search(source)
    folders = [folder for root in roots for folder in candidate_folders(source, root)]
    search.try_layouts(folders)
    # A few lost files are no reason to unpack all of ImageNet again.
    if not (search.best and search.best.streamed):
        search.try_archives(folders)
    if search.problems and not search.best:
        raise search.problems[0]
    return search.best


def candidate_folders(source: Source, root: Path) -> Iterator[Path]:
    """`root` and the folders below it: first those whose names fit, and the shallow before the deep."""
    queue = [(False, 0, root.resolve())]
    for _ in range(MAX_FOLDERS):
        if not queue:
            return
        _, depth, folder = heapq.heappop(queue)
        try:
            children = subfolders(folder, ENTRIES_TO_RECOGNISE)
        except InputError:  # Absent, or someone else's.
            continue
        yield folder
        crowded = depth > 0 and len(children) > MAX_UNNAMED_SUBFOLDERS
        # Kaggle's ImageNet has half a million XML files there, in folders that look like a copy.
        if folder / "Data" in children:
            children = [child for child in children if child.name != "Annotations"]
        for child in children if depth < MAX_DEPTH else ():
            skipped = crowded and not source.is_named_by(Path(child.name))
            if not skipped and child.name.lower() not in _PARTS_OF_A_COPY:
                heapq.heappush(queue, (not source.is_named_by(child), depth + 1, child))


class _Search:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.best: Dataset | None = None
        self.is_canonical = False
        self.problems: list[InputError] = []

    def try_layouts(self, folders: Iterable[Path]) -> None:
        for folder, layout in product(folders, self.source.layouts):
            with self._noting_problems(folder):
                if not self.is_canonical and (copy := layout(self.source, folder)):
                    self.is_canonical = not copy.deviations()
                    self.best = copy if self.is_canonical else self.best or copy

    def try_archives(self, folders: Iterable[Path]) -> None:
        for bundle, folder in product(self.source.bundles, folders):
            with self._noting_problems(folder):
                if not self.is_canonical and bundle.lies_in(folder):
                    self.try_layouts(candidate_folders(self.source, bundle.unpack(folder)))

    @contextmanager
    def _noting_problems(self, folder: Path) -> Iterator[None]:
        try:
            yield
        except PermissionError as error:
            if self.source.is_named_by(folder):
                self.problems.append(unreadable(error.filename, error))
        except InputError as problem:
            # A shared data root may hold other people's closed folders.
            if self.source.is_named_by(folder) or not isinstance(problem.__cause__, PermissionError):
                self.problems.append(problem)
