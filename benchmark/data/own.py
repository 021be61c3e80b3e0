"""A user's own images: class folders, with or without a split, or a CSV of paths and labels."""

import logging
import os
import unicodedata
from collections.abc import Mapping
from pathlib import Path

from clbench.data.classes import some_of
from clbench.data.dataset import Dataset, SplitName
from clbench.data.folders import (
    ENTRIES_TO_RECOGNISE,
    TEST_NAMES,
    TRAIN_NAMES,
    VAL_NAMES,
    class_files,
    entries,
    is_image_name,
    split_folders,
    subfolders,
)
from clbench.data.splits import FileSplit, Split
from clbench.data.table import read_table
from clbench.errors import InputError
from clbench.files import unreadable

# A set is streamed only if it exceeds both.
MAX_DECODED_IMAGES = 20_000
MAX_DECODED_FILE_BYTES = 512 << 20
MAX_SPLITS = 4
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")

NamedFiles = list[tuple[str, str]]
"""Paths, each with the name of its class."""

_log = logging.getLogger(__name__)


def own_dataset(path: Path) -> Dataset:
    path = path.parent.resolve() / path.name if path.is_file() else path.resolve()
    if path.is_dir():
        return _dataset(path, f"class folders in {path}", _read_folders(path))
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a folder of class folders, or a CSV file.")
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise InputError(
            f"{path} is neither a folder nor a CSV file. Unpack an archive, and save a spreadsheet as CSV."
        )
    return _dataset(path, f"images listed in {path}", read_table(path))


def _read_folders(root: Path) -> dict[SplitName, NamedFiles]:
    train = split_folders(root, TRAIN_NAMES)
    held_out = split_folders(root, TEST_NAMES + VAL_NAMES)
    others = set(subfolders(root)) - {*train, *held_out}
    # Beside `car` and `plane`, `train` is a class.
    if not train or (others and not (held_out and subfolders(train[0]))):
        _check_classes_are_not_splits(root)
        return {"train": _read_classes(root)}
    test = [folder for folder in held_out if subfolders(folder)][:1]
    if unused := sorted(folder.name for folder in {*others, *held_out, *train[1:]} - set(test)):
        used = " and ".join(folder.name for folder in train[:1] + test)
        _log.warning("Using %s in %s, and leaving out %s.", used, root, some_of(unused))
    parts: dict[SplitName, NamedFiles] = {"train": _read_classes(train[0])}
    if test:
        parts["test"] = _read_classes(test[0])
    return parts


def _check_classes_are_not_splits(root: Path) -> None:
    """Folders that hold the same sub-folders are more likely splits under other names than classes."""
    folders = subfolders(root)
    inner = [
        {path.name for path in subfolders(folder, ENTRIES_TO_RECOGNISE)} for folder in folders[:MAX_SPLITS]
    ]
    shared = sorted(
        {name for index, names in enumerate(inner) for name in names & set().union(*inner[:index])}
    )
    if len(shared) < 2 or len(folders) > MAX_SPLITS:
        return
    found = f"In {root}, the folders {some_of([folder.name for folder in folders])} hold {some_of(shared)}."
    if any("train" in folder.name.lower() for folder in folders):
        raise InputError(
            f"{found} If they are splits, name them train and test. If they are classes, use a CSV."
        )
    _log.warning(
        "%s The outer ones are taken as classes; if they are splits, name them train and test.", found
    )


def _read_classes(folder: Path) -> NamedFiles:
    names = [path.name for path in subfolders(folder)]
    if not names:
        raise InputError(
            f"{folder} has no class folders. Put the images of each class in a sub-folder of their own, "
            "or give a CSV file of paths and labels."
        )
    if loose := [entry.name for entry in entries(folder) if entry.is_file() and is_image_name(entry.name)]:
        _log.warning("Images in %s that are in no class folder are left out: %s.", folder, some_of(loose))
    files = class_files(folder, {name: index for index, name in enumerate(names)})
    # macOS decomposes accents, which would change the order of classes from one machine to another.
    names = [
        unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace")) for name in names
    ]
    return [(path, names[index]) for path, index in files]


def _dataset(path: Path, location: str, parts: Mapping[SplitName, NamedFiles]) -> Dataset:
    names = sorted({name for _, name in parts["train"]})
    if len(names) < 2:
        raise InputError(
            f"{path} has only the class {some_of(names)}, and at least two are needed. "
            "Add classes, or give the folder that holds the class folders."
        )
    if "test" in parts:
        tested = {name for _, name in parts["test"]}
        if untrained := sorted(tested - set(names)):
            raise InputError(
                f"In {path}, there are test images but no training images of {some_of(untrained)}. "
                "Add some, or spell the class the same way in both."
            )
        if untested := sorted(set(names) - tested):
            _log.warning("In %s, there are no test images of %s.", path, some_of(untested))
    labels = {name: label for label, name in enumerate(names)}
    splits: dict[SplitName, Split] = {
        split: FileSplit(f"{path} (own, {split})", [(file, labels[name]) for file, name in files].copy)
        for split, files in parts.items()
    }
    streamed = _is_large([file for files in parts.values() for file, _ in files])
    return Dataset(
        path.stem if path.is_file() else path.name, location, names, splits, is_own=True, streamed=streamed
    )


def _is_large(files: list[str]) -> bool:
    try:
        return len(files) > MAX_DECODED_IMAGES and sum(map(os.path.getsize, files)) > MAX_DECODED_FILE_BYTES
    except OSError as error:
        raise unreadable(error.filename, error) from None
