"""The built-in data sets and their official sizes. Imports nothing heavy, so listing them is instant."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

VTAB_PREFIX = "vtab-"
PILOT_PREFIX = "pilot-"


@dataclass(frozen=True)
class DatasetInfo:
    name: str
    description: str
    classes: int
    train_count: int
    test_count: int
    val_count: int = 0
    streamed: bool = False
    """Too large to hold decoded: images are decoded as they are read."""
    group: str = ""
    """Of a VTAB task: natural, specialized or structured."""
    count_tolerance: float = 0.0
    """The share by which a standard copy may differ from counts that we could not confirm."""


# Folder, description, classes and test images, from google-research/task_adaptation.
_VTAB_TASKS = {
    "natural": (
        ("caltech101", "Caltech-101, with the background class", 102, 6_084),
        ("cifar", "CIFAR-100", 100, 10_000),
        ("dtd", "Describable Textures", 47, 1_880),
        ("oxford_flowers102", "Oxford Flowers-102", 102, 6_149),
        ("oxford_iiit_pet", "Oxford-IIIT Pets", 37, 3_669),
        ("sun397", "SUN397 scenes", 397, 21_750),
        ("svhn", "Street View House Numbers", 10, 26_032),
    ),
    "specialized": (
        ("patch_camelyon", "PatchCamelyon tissue", 2, 32_768),
        ("eurosat", "EuroSAT land use", 10, 5_400),
        ("resisc45", "RESISC45 aerial scenes", 45, 6_300),
        ("diabetic_retinopathy", "Diabetic retinopathy grades", 5, 42_670),
    ),
    "structured": (
        ("clevr_count", "CLEVR, number of objects", 8, 15_000),
        ("clevr_dist", "CLEVR, distance to the closest object", 6, 15_000),
        ("dmlab", "DeepMind Lab frames", 6, 22_735),
        ("kitti", "KITTI, distance to the closest vehicle", 4, 711),
        ("dsprites_loc", "dSprites, x position", 16, 73_728),
        ("dsprites_ori", "dSprites, orientation", 16, 73_728),
        ("smallnorb_azi", "smallNORB, azimuth", 18, 12_150),
        ("smallnorb_ele", "smallNORB, elevation", 9, 12_150),
    ),
}

# Folder, description, classes, training images and test images.
_PILOT_SETS = (
    ("cub", "CUB-200-2011, split 80/20", 200, 9_430, 2_358),
    ("imagenet-r", "ImageNet-R", 200, 24_000, 6_000),
    ("imagenet-a", "ImageNet-A", 200, 5_981, 1_519),
    ("objectnet", "200 classes of ObjectNet", 200, 26_509, 6_628),
    ("omnibenchmark", "300 classes of OmniBenchmark", 300, 89_697, 5_985),
    ("vtab", "10 classes from each of 5 VTAB tasks", 50, 1_796, 8_619),
)

_ALL = (
    DatasetInfo("digits", "scikit-learn's 8 x 8 handwritten digits", 10, 1_438, 359),
    DatasetInfo("sprites", "Sprites that clbench renders, labelled by orientation", 8, 800, 1_600),
    DatasetInfo("cifar100", "CIFAR-100", 100, 50_000, 10_000),
    DatasetInfo("tinyimagenet", "Tiny ImageNet, tested on its validation set", 200, 100_000, 10_000),
    DatasetInfo(
        "imagenet", "ImageNet-1k, tested on its validation set", 1_000, 1_281_167, 50_000, streamed=True
    ),
    DatasetInfo("imagenet-r", "ImageNet-R, in DualPrompt's split", 200, 24_000, 6_000),
    DatasetInfo("cub200", "Caltech-UCSD Birds-200-2011", 200, 5_994, 5_794),
    DatasetInfo("cars196", "Stanford Cars", 196, 8_144, 8_041),
    DatasetInfo("sketch345", "The sketch domain of DomainNet", 345, 48_212, 20_916),
    *(
        DatasetInfo(VTAB_PREFIX + folder, f"VTAB-1k: {about}", classes, 800, test_count, 200, group=group)
        for group, tasks in _VTAB_TASKS.items()
        for folder, about, classes, test_count in tasks
    ),
    *(
        DatasetInfo(
            PILOT_PREFIX + folder, f"LAMDA-PILOT: {about}", classes, train, test, count_tolerance=0.05
        )
        for folder, about, classes, train, test in _PILOT_SETS
    ),
)

DATASETS: Mapping[str, DatasetInfo] = MappingProxyType({info.name: info for info in _ALL})

KNOWN_IMAGES = {
    ("cifar100", "train", 50_000): "4ba3af0602f3156ea71289b617fd109429237ac51ed9e137dd4835e62a595294",
    ("cifar100", "test", 10_000): "a5968296e0930ee4f93a6e1f1452aadc552e719e2d284521d7397dc36968783f",
}
"""Fingerprints of whole splits. They come from a copy of the official files, so a mismatch only warns."""
