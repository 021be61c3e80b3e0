"""The six data sets that LAMDA-PILOT's users fetch by hand: its authors' own subsets and splits."""

from pathlib import Path
from typing import NamedTuple

from clbench.data.archives import Bundle
from clbench.data.catalog import DATASETS, PILOT_PREFIX
from clbench.data.classes import ClassList, some_of
from clbench.data.dataset import Dataset, SplitName
from clbench.data.folders import class_files, split_folders, subfolders
from clbench.data.layouts import Source, plain_name
from clbench.data.splits import FileSplit
from clbench.errors import InputError

_LINKS = 'the "Datasets" section of https://github.com/LAMDA-CL/LAMDA-PILOT'


class _Archive(NamedTuple):
    name: str
    md5: str


# By the folder that PILOT reads. The checksums are the author's, from issue 5 of LAMDA-CL/RevisitingCIL.
_ARCHIVES = {
    "cub": _Archive("cub.zip", "85e342a2d5f941e740193602057df7a5"),
    "imagenet-r": _Archive("imagenet-r.zip", "730aa3fb9c7d2ec0b6381c6b23040681"),
    "imagenet-a": _Archive("ina.zip", "7f4aaf0b1532b7a0bd670822c152d3c5"),
    "objectnet": _Archive("objnet.tgz", "63ff7443a47bd682016a8ec59b8cc1bc"),
    "omnibenchmark": _Archive("omnibenchmark.zip", "f1c30808a707f9197c6c811ea52e5cbb"),
    "vtab": _Archive("vtab.zip", "a9c37bde6105a2516c900b0c33a437c1"),
}


def pilot_source(name: str) -> Source:
    folder = name.removeprefix(PILOT_PREFIX)
    archive = _ARCHIVES[folder]
    return Source(
        name=name,
        # No class list is published, so only a copy knows the names.
        classes=ClassList(tuple(map(str, range(DATASETS[name].classes)))),
        folder_pattern=f"^(pilot)?({plain_name(folder)}|{plain_name(Path(archive.name).stem)})(cil)?$",
        layouts=(_sorted_class_folders,),
        bundles=(Bundle({archive.name: folder}, md5=archive.md5),),
        remotes=(),
        by_hand=f"Get {archive.name} (MD5 {archive.md5}) from {_LINKS}, and put it in {{folder}}.",
        download_folder=folder,
    )


def _sorted_class_folders(source: Source, folder: Path) -> Dataset | None:
    """Four of the six have 200 classes, so only the folder's name tells them apart."""
    train, test = split_folders(folder, ["train"]), split_folders(folder, ["test"])
    if not (source.is_named_by(Path(folder.name)) and train and test):
        return None
    # As text, even where the names are numbers: torchvision's ImageFolder labels them so.
    names, tested = (sorted(path.name for path in subfolders(found[0])) for found in (train, test))
    if len(names) != len(source.classes.names):
        raise InputError(
            f"{train[0]} has {len(names)} class folders, but {source.name} has {len(source.classes.names)}. "
            + source.by_hand.format(folder="an empty folder")
        )
    if differing := sorted(set(names) ^ set(tested)):
        raise InputError(
            f"Only one of {train[0]} and {test[0]} has {some_of(differing)}. Unpack the archive again."
        )
    labels = {name: label for label, name in enumerate(names)}
    splits: dict[SplitName, FileSplit] = {
        "train": FileSplit(str(train[0]), lambda: class_files(train[0], labels)),
        "test": FileSplit(str(test[0]), lambda: class_files(test[0], labels)),
    }
    return Dataset(source.name, f"class folders in {folder}", names, splits)
