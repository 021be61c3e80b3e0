"""ImageNet-1k (Russakovsky et al., 2015). Its labels are the ranks of the sorted WordNet ids."""

from collections.abc import Sequence
from pathlib import Path

from clbench.data.archives import Bundle
from clbench.data.classes import ClassList
from clbench.data.dataset import Dataset
from clbench.data.folders import (
    ENTRIES_TO_RECOGNISE,
    TEST_NAMES,
    VAL_NAMES,
    image_files,
    label_by_name,
    matlab_records,
    read_lines,
    subfolders,
)
from clbench.data.layouts import ClassFolders, ParquetFiles, Source, training_folder_split
from clbench.data.remotes import HubCopy
from clbench.data.splits import FileSplit, LabelledFile
from clbench.errors import InputError

_DEVKIT = "ILSVRC2012_devkit_t12"
_PACKED_DEVKIT = Bundle.of(f"{_DEVKIT}.tar.gz")
_ARCHIVES = Bundle(
    {"ILSVRC2012_img_train.tar": "train", "ILSVRC2012_img_val.tar": "val", **_PACKED_DEVKIT.files}
)
_KAGGLE_LABELS = "LOC_val_solution.csv"


def _are_lemmas(names: Sequence[str]) -> bool:
    """The Hub names classes by words instead of ids. Three known places show their order."""
    landmarks = {0: "tench", 397: "puffer", 398: "abacus"}
    return len(names) == 1_000 and all(names[label].startswith(word) for label, word in landmarks.items())


_PARQUET = ParquetFiles(test_names=VAL_NAMES, in_official_order=_are_lemmas)


def _flat_validation(source: Source, folder: Path) -> Dataset | None:
    """The official and Kaggle layouts keep all validation images in one folder, and the labels apart."""
    val = folder / "val"
    if not val.is_dir() or subfolders(val, ENTRIES_TO_RECOGNISE):
        return None
    train = training_folder_split(source, folder)
    if train is None:
        return None
    # Kaggle's images lie in ILSVRC/Data/CLS-LOC, three levels below their labels.
    for place in (folder, *folder.parents[:3]):
        if (listing := place / _KAGGLE_LABELS).is_file():
            return source.found(
                "Kaggle layout", folder, {"train": train, "test": _kaggle(source, val, listing)}
            )
        if not (place / _DEVKIT).is_dir() and _PACKED_DEVKIT.lies_in(place):
            place = _PACKED_DEVKIT.unpack(place)
        if (data := place / _DEVKIT / "data").is_dir():
            return source.found(
                "official layout", folder, {"train": train, "test": _devkit(source, val, data)}
            )
    raise InputError(
        f"The images in {val} have no labels. Put {_DEVKIT}.tar.gz or {_KAGGLE_LABELS} in {folder}."
    )


def _kaggle(source: Source, val: Path, listing: Path) -> FileSplit:
    def parse(line: str) -> tuple[str, int] | None:
        name, prediction = line.split(",")
        return None if name == "ImageId" else (name, source.classes.label(prediction.split()[0], listing))

    def list_files() -> list[LabelledFile]:
        return label_by_name(
            val, dict(filter(None, read_lines(listing, parse, "an image and a class"))), listing
        )

    return FileSplit(str(val), list_files, watched=[val, listing])


def _devkit(source: Source, val: Path, data: Path) -> FileSplit:
    meta, truth = data / "meta.mat", data / "ILSVRC2012_validation_ground_truth.txt"

    def list_files() -> list[LabelledFile]:
        # The devkit numbers classes its own way, and also lists the inner nodes of the hierarchy.
        with matlab_records(meta, "synsets") as synsets:
            labels = {int(row[0]): source.classes.label(str(row[1]), meta) for row in synsets if row[4] == 0}
        in_order = read_lines(truth, lambda line: labels[int(line)], "a class number of meta.mat")
        files = list(image_files(val))
        if len(files) != len(in_order):
            raise InputError(
                f"{val} has {len(files):,} images, but {truth.name} labels {len(in_order):,}. "
                "Unpack ILSVRC2012_img_val.tar again."
            )
        return list(zip(files, in_order, strict=True))

    return FileSplit(str(val), list_files, watched=[val, meta, truth])


SOURCE = Source(
    name="imagenet",
    # Numbers from 1 may be the devkit's, which have another order.
    classes=ClassList.shipped("imagenet", numbered_from=(0,)),
    folder_pattern="(?<!tiny)imagenet(1k|2012)?$|ilsvrc",
    layouts=(ClassFolders(VAL_NAMES + TEST_NAMES), _flat_validation, _PARQUET),
    bundles=(_ARCHIVES,),
    remotes=(
        HubCopy(
            "ILSVRC/imagenet-1k",
            _PARQUET,
            splits=("train", "validation"),
            revision="49e2ee26f3810fb5a7536bbf732a7b07389a47b5",
        ),
    ),
    by_hand=(
        "ImageNet is gated. Before fetching it, accept its terms at "
        "https://huggingface.co/datasets/ILSVRC/imagenet-1k and run `hf auth login`. "
        f"Or register at https://image-net.org and put {', '.join(_ARCHIVES.files)} in {{folder}}."
    ),
)
