"""Stanford Cars. Its official class order is not the alphabetical one."""

from functools import partial
from pathlib import Path

from clbench.data.archives import Bundle
from clbench.data.catalog import DATASETS
from clbench.data.classes import ClassList
from clbench.data.dataset import Dataset
from clbench.data.folders import checked_label, matlab_records
from clbench.data.layouts import ClassFolders, ParquetFiles, Source
from clbench.data.remotes import HubCopy
from clbench.data.splits import FileSplit, LabelledFile
from clbench.errors import InputError

_INFO = DATASETS["cars196"]
_PARQUET = ParquetFiles()
_TRAIN_LABELS = "cars_train_annos.mat"
_TEST_LABELS = "cars_test_annos_withlabels.mat"
_KAGGLE = "rickyyyyyyy/torchvision-stanford-cars"
_ARCHIVES = Bundle.of("cars_train.tgz", "cars_test.tgz", "car_devkit.tgz", _TEST_LABELS)

_label = partial(checked_label, classes=_INFO.classes, first=1)


def _devkit(source: Source, folder: Path) -> Dataset | None:
    if not ((folder / "cars_train").is_dir() and (folder / "cars_test").is_dir()):
        return None
    places = (folder / "devkit", folder, folder / "car_devkit" / "devkit")
    listings = {
        name: [place / name for place in places if (place / name).is_file()]
        for name in (_TRAIN_LABELS, _TEST_LABELS)
    }
    if lacking := [name for name, found in listings.items() if not found]:
        raise InputError(
            f"Images in {folder} have no labels: cars_annos.mat does not describe them. "
            f"Put {' and '.join(lacking)} in {places[0]}, or use the Kaggle data set {_KAGGLE} instead."
        )
    train = _devkit_split(folder / "cars_train", listings[_TRAIN_LABELS][0])
    test = _devkit_split(folder / "cars_test", listings[_TEST_LABELS][0])
    return source.found("devkit layout", folder, {"train": train, "test": test})


def _devkit_split(images: Path, listing: Path) -> FileSplit:
    # One of Kaggle's copies has each folder inside another of the same name.
    if (images / images.name).is_dir():
        images /= images.name

    def list_files() -> list[LabelledFile]:
        with matlab_records(listing, "annotations") as rows:
            return [(f"{images}/{row['fname']}", _label(row["class"])) for row in rows]

    return FileSplit(str(images), list_files)


def _all_in_one(source: Source, folder: Path) -> Dataset | None:
    listing = folder / "cars_annos.mat"
    if not (listing.is_file() and (folder / "car_ims").is_dir()):
        return None

    def list_files(*, test: bool) -> list[LabelledFile]:
        with matlab_records(listing, "annotations") as rows:
            chosen = (row for row in rows if bool(row["test"]) == test)
            return [(f"{folder}/{row['relative_im_path']}", _label(row["class"])) for row in chosen]

    train = FileSplit(f"{listing} (train)", partial(list_files, test=False))
    test = FileSplit(f"{listing} (test)", partial(list_files, test=True))
    return source.found("all-in-one layout", folder, {"train": train, "test": test})


def _check_split(copy: Dataset) -> str | None:
    # Within a few images, since the test set is also quoted as 8,040.
    if abs(copy.count("train") - _INFO.test_count) + abs(copy.count("test") - _INFO.train_count) <= 4:
        return "This copy of cars196 seems to have its train and test splits swapped."
    return None


SOURCE = Source(
    name=_INFO.name,
    classes=ClassList.shipped(_INFO.name),
    folder_pattern="cars|car196",
    layouts=(_devkit, _all_in_one, ClassFolders(), _PARQUET),
    bundles=(_ARCHIVES, Bundle.of("car_ims.tgz", "cars_annos.mat")),
    remotes=(
        HubCopy("tanganke/stanford_cars", _PARQUET, revision="9abf6cf7d6dfa7b95152a0d6e791ea9435b47a40"),
    ),
    by_hand=(
        f"Stanford's own links are dead. By hand: unpack the Kaggle data set {_KAGGLE} in {{folder}}, "
        f"or put {', '.join(_ARCHIVES.files)} there."
    ),
    check_split=_check_split,
)
