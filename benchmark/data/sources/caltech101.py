"""Caltech-101 (Fei-Fei et al., 2004). It has no official split, and 31 to 800 images in a class."""

from dataclasses import replace

from clbench.data.archives import Bundle
from clbench.data.classes import ClassList
from clbench.data.layouts import (
    Source,
    chosen_from,
    held_out_portion,
    training_portion,
    unsplit_class_folders,
)
from clbench.data.remotes import WebFile, WebFiles

# The address and the checksum are torchvision's.
_ARCHIVE = WebFile(
    "https://data.caltech.edu/records/mzrjq-6wc02/files/caltech-101.zip",
    "3138e1922a9193bfa496528edbbc45d0",
    "md5",
)
_INNER_ARCHIVE = "101_ObjectCategories.tar.gz"

_WHOLE = Source(
    name="caltech101",
    classes=replace(ClassList.shipped("caltech101", numbered_from=()), ignored=("BACKGROUND_Google",)),
    folder_pattern="caltech101|101objectcategories",
    layouts=(unsplit_class_folders,),
    bundles=(Bundle.of(_ARCHIVE.name, only=_INNER_ARCHIVE), Bundle.of(_INNER_ARCHIVE)),
    remotes=(WebFiles([_ARCHIVE]),),
    by_hand=f"By hand: put {_ARCHIVE.url} in {{folder}}.",
)
SOURCES = {
    "caltech101": chosen_from(_WHOLE, "caltech101", training_portion(), held_out_portion()),
    # A share and not a number, so that the classes stay unbalanced.
    "caltech101-lite": chosen_from(
        _WHOLE, "caltech101-lite", training_portion(share=0.4), held_out_portion()
    ),
}
