"""ImageNet-R. It has no official split; the canonical one here is that of L2P and DualPrompt."""

import hashlib
import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from clbench.data.archives import Bundle
from clbench.data.classes import ClassList
from clbench.data.dataset import Dataset
from clbench.data.layouts import ClassFolders, ParquetFiles, Source, class_folder_split
from clbench.data.remotes import HubCopy, WebFile, WebFiles
from clbench.data.splits import FileSplit, LabelledFile

TRAIN_SHARE = 0.8

# The checksum is that of tensorflow/datasets.
_ARCHIVE = WebFile(
    "https://people.eecs.berkeley.edu/~hendrycks/imagenet-r.tar",
    "18c6bf493b39a0d975d48e587437f562caab9c52ae6327dcfa9dd8eb54aa1b52",
)
_PARQUET = ParquetFiles(label_column="wnid", train_names=("test",), test_names=())
# CODA-Prompt's and Mammoth's lists number the classes in a shuffled order.
_CLASSES = ClassList.shipped("imagenet-r", numbered_from=())


def dualprompt_split(files: Iterable[LabelledFile]) -> tuple[list[LabelledFile], list[LabelledFile]]:
    """The first 80% in TensorFlow Datasets' order, which hashes the split's, class's and file's names."""

    def position(file: LabelledFile) -> bytes:
        key = f"test{_CLASSES.names[file[1]]}_{Path(file[0]).name}"
        return hashlib.md5(os.fsencode(key), usedforsecurity=False).digest()

    ordered = sorted(files, key=position)
    cut = round(TRAIN_SHARE * len(ordered))
    return ordered[:cut], ordered[cut:]


def _official(source: Source, folder: Path) -> Dataset | None:
    whole = class_folder_split(source, folder)
    if whole is None:
        return None
    parts = cache(lambda: dualprompt_split(whole.files))
    train = FileSplit(f"{folder} (train)", lambda: parts()[0])
    test = FileSplit(f"{folder} (test)", lambda: parts()[1])
    return source.found("official layout", folder, {"train": train, "test": test})


def _check_split(copy: Dataset) -> str | None:
    train, test = copy.splits["train"], copy.splits.get("test")
    if not (isinstance(train, FileSplit) and isinstance(test, FileSplit)):
        return (
            "This copy of imagenet-r has no file names, so it is split 80/20 by digest, not as in DualPrompt."
        )
    if set(dualprompt_split(train.files + test.files)[0]) != set(train.files):
        return "These imagenet-r folders hold another split than DualPrompt's."
    return None


SOURCE = Source(
    name="imagenet-r",
    classes=_CLASSES,
    folder_pattern="imagenetr",
    layouts=(_official, ClassFolders(), _PARQUET),
    bundles=(Bundle.of(_ARCHIVE.name), Bundle.of("imagenet-r.zip")),
    remotes=(WebFiles([_ARCHIVE]),),
    custom_remotes=(HubCopy("axiong/imagenet-r", _PARQUET, splits=("test",), config="test"),),
    by_hand=f"By hand: put {_ARCHIVE.url} in {{folder}}.",
    check_split=_check_split,
)
