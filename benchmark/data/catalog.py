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
    domains: tuple[str, ...] = ()
    """Each has images of the same classes."""
    module: str = ""
    """The file in `sources` whose SOURCES hold it, where that file has several."""

    @property
    def labels(self) -> int:
        """A class has one in each domain."""
        return self.classes * max(1, len(self.domains))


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

_PACS = ("photo", "art_painting", "cartoon", "sketch")
_DOMAINNET = ("clipart", "infograph", "painting", "quickdraw", "real", "sketch")

_ALL = (
    DatasetInfo("digits", "scikit-learn's 8 x 8 handwritten digits", 10, 1_438, 359),
    DatasetInfo(
        "digits-domains",
        "The digits 0 to 2: plain, then inverted, then turned",
        3,
        428,
        109,
        domains=("plain", "inverted", "turned"),
    ),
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
    DatasetInfo(
        "tinyimagenet-lite",
        "20 + 10 images of each Tiny ImageNet class",
        200,
        4_000,
        2_000,
        module="tinyimagenet",
    ),
    DatasetInfo("cub50", "The first 50 classes of cub200", 50, 1_500, 1_389),
    DatasetInfo(
        "caltech101",
        "Caltech-101 without its background, split 80/20",
        101,
        6_941,
        1_736,
        module="caltech101",
    ),
    DatasetInfo(
        "caltech101-lite", "40% + 20% of each class of Caltech-101", 101, 3_476, 1_736, module="caltech101"
    ),
    DatasetInfo(
        "eurosat", "EuroSAT's RGB satellite images, split 80/20", 10, 21_600, 5_400, module="eurosat"
    ),
    DatasetInfo("eurosat-lite", "350 + 200 images of each EuroSAT class", 10, 3_500, 2_000, module="eurosat"),
    DatasetInfo("pacs", "PACS in 4 domains, split 80/20", 7, 7_993, 1_998, domains=_PACS, module="pacs"),
    DatasetInfo(
        "pacs-lite",
        "Up to 60 + 40 images of each class in each PACS domain",
        7,
        1_680,
        1_063,
        domains=_PACS,
        module="pacs",
    ),
    DatasetInfo(
        "domainnet",
        "DomainNet in 6 domains, cleaned version",
        345,
        409_832,
        176_743,
        streamed=True,
        domains=_DOMAINNET,
    ),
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
    ("tinyimagenet-lite", "train", 4_000): "7572908044a0f4adc420c27a095d2b519337fed41a0a8002a99be4771eb3a681",
    ("tinyimagenet-lite", "test", 2_000): "68bd6e4e6a09a2093a71ebeecd3da10b61950d1bb4960352851eb578723648a3",
    ("cub50", "train", 1_500): "f43d11bbab7bd095d6cf3e7989e81c04a7e6448557ce06d8e024547af2d47b74",
    ("cub50", "test", 1_389): "0bf2a587040c48940d427cb300202f202bd08b4d87a1a278b9efc8351fdd0fe0",
    ("caltech101-lite", "train", 3_476): "ecc135235898f18ca77b087dbe3beb2cc93e4154313ebb90c4f9ebd7d98abcb6",
    ("caltech101-lite", "test", 1_736): "396cacc43d44be6fac3befe5ddd5947cbb1e9c9cc861b31a7826e65f0d9a2813",
    ("eurosat-lite", "train", 3_500): "fb4f21c81cd38c43f1f0d5c052391fbbdcf8481e8ce7db02a62060081f3e0f9c",
    ("eurosat-lite", "test", 2_000): "b378bec9c383a074c8f695feba89962b30fe7a5e5b2d6247a4b38cef12c33092",
    ("pacs", "train", 7_993): "b5faa3acb12cdab9d6f1372df7528e18eba958f63c10f77fbe15cb808bbf6a02",
    ("pacs", "test", 1_998): "527ba9a711fbd8248b874812b2c00d3cce507d3d47796369a0c47e8bceb07131",
    ("pacs-lite", "train", 1_680): "69a68aa3bc3ec02ac971f59a1e702a169b2da1438be4705e4814e260692e2e8b",
    ("pacs-lite", "test", 1_063): "6f4432eafef37182d81828ad88699d961c147b87e34873c562140acfe370a57f",
}
"""Fingerprints of whole splits. They come from copies of the official files, so a mismatch only warns."""
