"""The sketch domain of DomainNet (cleaned version), in its official split and class order."""

from pathlib import Path

from clbench.data.archives import Bundle
from clbench.data.classes import ClassList
from clbench.data.dataset import Dataset
from clbench.data.folders import image_files, path_list_split
from clbench.data.layouts import ClassFolders, ParquetFiles, Source
from clbench.data.remotes import HubCopy, WebFile, WebFiles

SITE = "http://csr.bu.edu/ftp/visda/2019/multi-source"
# The checksums are those of tensorflow/datasets.
FILES = (
    WebFile(f"{SITE}/sketch.zip", "23a7dbae7016b343e934399beaa8a68728fb5e570ebe2c71df9b75cf91c499fc"),
    WebFile(
        f"{SITE}/domainnet/txt/sketch_train.txt",
        "72f4bc6afa5702a1ccba800d0053c1427de87439dfaf246dbc9a2e71abfec54f",
    ),
    WebFile(
        f"{SITE}/domainnet/txt/sketch_test.txt",
        "3fb48fca18c507c4321f007c3f62b308ec232ff6928cbfe2af64e76ec366e840",
    ),
)
_PARQUET = ParquetFiles(domain="sketch")


def _official(source: Source, folder: Path) -> Dataset | None:
    """The lists lie beside the `sketch` folder, inside it, or in a neighbouring folder such as `txt`."""
    train, test = folder / "sketch_train.txt", folder / "sketch_test.txt"
    if not (train.is_file() and test.is_file()):
        return None
    base = next((place for place in (folder, *folder.parents[:2]) if (place / "sketch").is_dir()), None)
    if base is None:
        return None
    classes = len(source.classes.names)
    return source.found(
        "official lists",
        folder,
        {"train": path_list_split(train, base, classes), "test": path_list_split(test, base, classes)},
    )


def _class_folders(source: Source, folder: Path) -> Dataset | None:
    """All six domains have the same classes, so a folder's or a file's name must say that it is this one."""
    copy = ClassFolders()(source, folder)
    if copy and not source.is_named_by(folder):
        return copy if Path(next(image_files(folder), "")).name.startswith("sketch") else None
    return copy


SOURCE = Source(
    name="sketch345",
    classes=ClassList.shipped("sketch345"),
    folder_pattern="sketch",
    layouts=(_official, _class_folders, _PARQUET),
    bundles=(Bundle.of(*(file.name for file in FILES)),),
    remotes=(
        WebFiles(FILES),
        HubCopy("wltjr1007/DomainNet", _PARQUET, revision="ee20570ae7a29c51571e55a9a17983f7625295d6"),
    ),
    by_hand=f"By hand: put {', '.join(file.url for file in FILES)} in {{folder}}.",
)
