"""Caltech-UCSD Birds-200-2011, in its official split and without cropping to the boxes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from clbench.data.archives import Bundle
from clbench.data.classes import ClassList
from clbench.data.dataset import Dataset
from clbench.data.folders import checked_label, read_lines
from clbench.data.layouts import ClassFolders, ParquetFiles, Source
from clbench.data.remotes import HubCopy, WebFile, WebFiles
from clbench.data.splits import FileSplit, LabelledFile
from clbench.errors import InputError

Value = TypeVar("Value")

RESPLIT_COUNTS = (9_430, 2_358)

# The checksum is that of tensorflow/datasets.
_ARCHIVE = WebFile(
    "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
    "0c685df5597a8b24909f6a7c9db6d11e008733779a671760afef78feb49bf081",
)
_PARQUET = ParquetFiles()
_CLASSES = ClassList.shipped("cub200")
_LISTS = ("images.txt", "image_class_labels.txt", "train_test_split.txt")


def _official(source: Source, folder: Path) -> Dataset | None:
    if not all((folder / name).is_file() for name in _LISTS):
        return None
    # NABirds has lists of the same names.
    if not (folder / "images" / _CLASSES.names[0]).is_dir():
        return None
    train = FileSplit(f"{folder} (train)", partial(_list_files, folder, train=True))
    test = FileSplit(f"{folder} (test)", partial(_list_files, folder, train=False))
    return source.found("official layout", folder, {"train": train, "test": test})


def _list_files(folder: Path, *, train: bool) -> list[LabelledFile]:
    paths = by_image(folder / _LISTS[0], str, "a path")
    labels = by_image(
        folder / _LISTS[1], partial(checked_label, classes=200, first=1), "a class from 1 to 200"
    )
    in_train = training_marks(folder)
    if not paths.keys() == labels.keys() == in_train.keys():
        raise InputError(f"{', '.join(_LISTS)} in {folder} list different images. Unpack the archive again.")
    return [(f"{folder}/images/{paths[image]}", labels[image]) for image in paths if in_train[image] == train]


def training_marks(folder: Path) -> dict[str, bool]:
    return by_image(folder / _LISTS[2], {"0": False, "1": True}.__getitem__, "0 or 1")


def by_image(listing: Path, convert: Callable[[str], Value], expected: str) -> dict[str, Value]:
    def parse(line: str) -> tuple[str, Value]:
        image, value = line.split(maxsplit=1)
        return image, convert(value)

    return dict(read_lines(listing, parse, f"an image number and {expected}"))


def _check_split(copy: Dataset) -> str | None:
    if (copy.count("train"), copy.count("test")) == RESPLIT_COUNTS:
        return "This copy of cub200 is an 80/20 re-split, not the official split."
    return None


SOURCE = Source(
    name="cub200",
    classes=_CLASSES,
    folder_pattern=r"cub(\d|$)|birds200",
    layouts=(_official, ClassFolders(), _PARQUET),
    bundles=(Bundle.of(_ARCHIVE.name), Bundle.of("cub.zip")),
    remotes=(WebFiles([_ARCHIVE]), HubCopy("bentrevett/caltech-ucsd-birds-200-2011", _PARQUET)),
    by_hand=f"By hand: put {_ARCHIVE.url} in {{folder}}.",
    check_split=_check_split,
)
