"""CIFAR-100 (Krizhevsky, 2009)."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from clbench.data.archives import Bundle
from clbench.data.classes import ClassList
from clbench.data.dataset import Dataset
from clbench.data.images import Indices, Pixels
from clbench.data.layouts import ClassFolders, ParquetFiles, Source
from clbench.data.remotes import HubCopy, WebFile, WebFiles
from clbench.data.splits import ArraySplit
from clbench.errors import InputError
from clbench.inert_pickle import Record, as_array, load_inert

_ARCHIVE = WebFile(
    "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85", "md5"
)
_PARQUET = ParquetFiles("img", "fine_label")


def _official(source: Source, folder: Path) -> Dataset | None:
    if not all((folder / name).is_file() for name in ("train", "test", "meta")):
        return None
    with _pickled_dict(folder / "meta") as meta:
        names = list(map(_text, meta["fine_label_names"]))
    labels = source.match_classes(names, folder)
    if labels is None:
        return None
    read = partial(_read_batch, {index: labels[name] for index, name in enumerate(names)})
    train, test = (ArraySplit(folder / name, read) for name in ("train", "test"))
    return source.found("official pickles", folder, {"train": train, "test": test})


def _read_batch(official: dict[int, int], path: Path) -> tuple[Pixels, Indices]:
    with _pickled_dict(path) as batch:
        labels = np.array([official[label] for label in batch["fine_labels"]], dtype=np.int64)
        channels_first = as_array(batch["data"]).view(np.uint8).reshape(len(labels), 3, 32, 32)
    return channels_first.transpose(0, 2, 3, 1), labels


@contextmanager
def _pickled_dict(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the file's dictionary. An entry that the block finds lacking or wrong is blamed on the file."""
    try:
        if isinstance(content := load_inert(path), Record):
            raise ValueError(f"it asks to run {content.module}.{content.global_name}")
        yield {_text(key): value for key, value in content.items()}
    except Exception as error:  # A damaged pickle can fail in any way.
        raise InputError(
            f"{path} is not a CIFAR-100 file ({type(error).__name__}: {error}). "
            "Delete this copy and fetch it again."
        ) from None


def _text(value: object) -> str:
    """Files that Python 3 has saved again may hold their names as bytes."""
    return value.decode() if isinstance(value, bytes) else str(value)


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
