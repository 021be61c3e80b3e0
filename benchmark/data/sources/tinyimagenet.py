"""Tiny ImageNet. Its labels are the ranks of the sorted WordNet ids, as with class folders."""

from dataclasses import replace
from pathlib import Path

from clbench.data.archives import Bundle
from clbench.data.classes import ClassList
from clbench.data.dataset import Dataset
from clbench.data.folders import TEST_NAMES, VAL_NAMES, label_by_name, read_lines
from clbench.data.layouts import (
    ClassFolders,
    ParquetFiles,
    Portion,
    Source,
    chosen_from,
    training_folder_split,
)
from clbench.data.remotes import HubCopy, WebFile, WebFiles
from clbench.data.splits import FileSplit, LabelledFile

_ARCHIVE = WebFile(
    "http://cs231n.stanford.edu/tiny-imagenet-200.zip", "90528d7ca1a48142e341f4ef8d21d0de", "md5"
)
_PARQUET = ParquetFiles(test_names=VAL_NAMES)

# The Hub copy's ids, as third parties report them. Any other unknown id is refused when loading.
_HUB_IDS = {
    "n02666347": "n02666196",
    "n03373237": "n02190166",
    "n04465666": "n04465501",
    "n04598010": "n04597913",
    "n07056680": "n04067472",
    "n07646821": "n01855672",
    "n07647870": "n03250847",
    "n07657664": "n07579787",
    "n07975909": "n02206856",
    "n08496334": "n02730930",
    "n08620881": "n03976657",
    "n08742578": "n02085620",
    "n12520864": "n02906734",
    "n13001041": "n07734744",
    "n13652335": "n03804744",
    "n13652994": "n02999410",
    "n13719102": "n01945685",
    "n14991210": "n07747607",
}


def _official(source: Source, folder: Path) -> Dataset | None:
    listing = folder / "val" / "val_annotations.txt"
    train = training_folder_split(source, folder) if listing.is_file() else None
    if train is None:
        return None

    def parse(line: str) -> tuple[str, int]:
        name, wnid, *_ = line.split()
        return Path(name).stem, source.classes.label(wnid, listing)

    def list_val() -> list[LabelledFile]:
        return label_by_name(
            listing.parent, dict(read_lines(listing, parse, "a file name and a class")), listing
        )

    return source.found(
        "official layout", folder, {"train": train, "test": FileSplit(str(listing), list_val)}
    )


SOURCE = Source(
    name="tinyimagenet",
    # The Hub copy, wnids.txt and sorted folders each number the classes in another order.
    classes=ClassList.shipped("tinyimagenet", aliases=_HUB_IDS, numbered_from=()),
    folder_pattern="tinyim",
    layouts=(_PARQUET, ClassFolders(VAL_NAMES + TEST_NAMES), _official),
    bundles=(Bundle.of(_ARCHIVE.name),),
    remotes=(WebFiles([_ARCHIVE]), HubCopy("zh-plus/tiny-imagenet", _PARQUET, splits=("train", "valid"))),
    by_hand=f"By hand: put {_ARCHIVE.url} in {{folder}}.",
)
# The Hub copy has not kept the file names.
_WITH_NAMES = replace(SOURCE, layouts=SOURCE.layouts[1:], remotes=SOURCE.remotes[:1])
SOURCES = {
    "tinyimagenet-lite": chosen_from(
        _WITH_NAMES, "tinyimagenet-lite", Portion(at_most=20), Portion(at_most=10)
    )
}
