"""Small generated data sets, for tests that need data but are not about its layouts."""

from pathlib import Path

from support import data_layouts
from support.data_images import generate, write_tree

_STAND_INS = {
    "cifar100": data_layouts.cifar_pickles,
    "imagenet-r": data_layouts.imagenet_r_official,
    "cub200": data_layouts.cub_official,
    "cars196": data_layouts.cars_devkit,
    "sketch345": data_layouts.sketch_lists,
    "tinyimagenet": data_layouts.tiny_official,
    "imagenet": data_layouts.imagenet_kaggle,
}


def write_stand_in(name, root, train_per_class=2, test_per_class=1):
    """Write a built-in data set with all its classes under `root`, and return its folder.

    ImageNet-R is pooled and split 80/20 when loaded, like the real one: only 4 to 1 is kept exactly.
    """
    folder = Path(root) / name
    content = data_layouts.content_of(name, train_per_class, test_per_class)
    _STAND_INS.get(name, data_layouts.vtab_lists)(content, folder)
    return folder


def write_class_folders(root, classes=4, per_class=10, test_per_class=0, size=16):
    """Write root/<class>/, or with `test_per_class` root/{train,test}/<class>/. Returns `root`.

    `classes` is a number or a list of names. Each class has its own colour, so it can be learnt.
    """
    root = Path(root)
    names = [f"class{label:03}" for label in range(classes)] if isinstance(classes, int) else classes
    write_tree(root / "train" if test_per_class else root, generate(len(names), per_class, 0, size), names)
    write_tree(root / "test", generate(len(names), test_per_class, 1, size), names)
    return root
