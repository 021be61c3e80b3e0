"""The first 50 classes of CUB-200-2011, in its official split. A copy need not hold the other classes."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from clbench.data.classes import ClassList
from clbench.data.dataset import Dataset
from clbench.data.layouts import Source
from clbench.data.sources import cub200
from clbench.data.splits import FileSplit, LabelledFile
from clbench.errors import InputError

_LABELS = {name: label for label, name in enumerate(cub200.SOURCE.classes.names[:50])}
_LISTS = ("images.txt", "train_test_split.txt")


def _official(source: Source, folder: Path) -> Dataset | None:
    first_class = folder / "images" / source.classes.names[0]
    if not (first_class.is_dir() and all((folder / name).is_file() for name in _LISTS)):
        return None
    train = FileSplit(f"{folder} (50 classes, train)", partial(_list_files, folder, train=True))
    test = FileSplit(f"{folder} (50 classes, test)", partial(_list_files, folder, train=False))
    return source.found("official layout", folder, {"train": train, "test": test})


def _list_files(folder: Path, *, train: bool) -> list[LabelledFile]:
    paths, in_train = cub200.by_image(folder / _LISTS[0], Path, "a path"), cub200.training_marks(folder)
    if paths.keys() - in_train.keys():
        raise InputError(
            f"{' and '.join(_LISTS)} in {folder} list different images. Unpack the archive again."
        )
    return [
        (str(folder / "images" / path), _LABELS[path.parent.name])
        for image, path in paths.items()
        if path.parent.name in _LABELS and in_train[image] == train
    ]


SOURCE = replace(
    cub200.SOURCE,
    name="cub50",
    classes=ClassList(tuple(_LABELS)),
    layouts=(_official,),
    bundles=cub200.SOURCE.bundles[:1],
    remotes=cub200.SOURCE.remotes[:1],
    check_split=None,
    download_folder="cub200",
)
