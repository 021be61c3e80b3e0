"""CIFAR-100 (Krizhevsky, 2009)."""

from functools import partial
from pathlib import Path

import numpy as np

from clbench.data.archives import Bundle
from clbench.data.classes import ClassList
from clbench.data.dataset import Dataset
from clbench.data.hub import HubCopy
from clbench.data.images import Indices, Pixels
from clbench.data.layouts import ClassFolders, ParquetFiles
from clbench.data.pickles import pickled_dict
from clbench.data.source import Source
from clbench.data.splits import ArraySplit
from clbench.data.web import WebFile, WebFiles

_ARCHIVE = WebFile(
    "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85", "md5"
)
_PARQUET = ParquetFiles("img", "fine_label")


def _official(source: Source, folder: Path) -> Dataset | None:
    if not all((folder / name).is_file() for name in ("train", "test", "meta")):
        return None
    with pickled_dict(folder / "meta") as meta:
        names = [name.decode() if isinstance(name, bytes) else str(name) for name in meta["fine_label_names"]]
    labels = source.match_classes(names, folder)
    if labels is None:
        return None
    read = partial(_read_batch, {index: labels[name] for index, name in enumerate(names)})
    return source.found(
        "official pickles",
        folder,
        {"train": ArraySplit(folder / "train", read), "test": ArraySplit(folder / "test", read)},
    )


def _read_batch(official: dict[int, int], path: Path) -> tuple[Pixels, Indices]:
    with pickled_dict(path) as batch:
        labels = np.array([official[label] for label in batch["fine_labels"]], dtype=np.int64)
        channels_first = np.frombuffer(batch["data"].content, np.uint8).reshape(len(labels), 3, 32, 32)
    return channels_first.transpose(0, 2, 3, 1), labels


SOURCE = Source(
    name="cifar100",
    classes=ClassList.shipped("cifar100", aliases={"cra": "crab"}),
    folder_pattern="cifar",
    layouts=(_PARQUET, _official, ClassFolders()),
    bundles=(Bundle.of(_ARCHIVE.name),),
    remotes=(
        HubCopy("uoft-cs/cifar100", _PARQUET, revision="aadb3af77e9048adbea6b47c21a81e47dd092ae5"),
        WebFiles([_ARCHIVE]),
    ),
    by_hand=f"By hand: put {_ARCHIVE.url} in {{folder}}.",
)
