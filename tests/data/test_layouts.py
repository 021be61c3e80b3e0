"""The same images mean the same in every layout."""

import pickle
from functools import partial

import pytest

from clbench.data.catalog import DATASETS
from clbench.data.locate import locate_dataset, source_of
from support import data_layouts as layouts
from support.data_images import labelled, loaded, write_tree
from support.data_layouts import class_folders, content_of, packed
from support.datasets import write_stand_in

with_val = partial(class_folders, test="val")
CARS_ARCHIVES = {
    "cars_train.tgz": ["cars_train"],
    "cars_test.tgz": ["cars_test"],
    "car_devkit.tgz": ["devkit"],
    "cars_test_annos_withlabels.mat": ["cars_test_annos_withlabels.mat"],
}
SKETCH_ARCHIVES = {"sketch.zip": ["sketch"]} | {
    name: [name] for name in ("sketch_train.txt", "sketch_test.txt")
}


def tiny_regrouped(content, folder):
    layouts.tiny_official(content, folder)
    val = folder / "tiny-imagenet-200" / "val"
    (val / "images").rename(folder / ".removed")
    write_tree(val, content.test, content.names)


def cars_numbered(content, folder):
    with_val(content, folder / "cars196", rename=lambda name: str(content.names.index(name) + 1))


LAYOUTS = {
    "cifar100": {
        "pickles": layouts.cifar_pickles,
        "pickles saved again with protocol 2": partial(
            layouts.cifar_pickles, dumps=partial(pickle.dumps, protocol=2)
        ),
        "pickles saved again with protocol 5": partial(
            layouts.cifar_pickles, dumps=partial(pickle.dumps, protocol=5)
        ),
        "archive": packed(layouts.cifar_pickles, {"cifar-100-python.tar.gz": ["cifar-100-python"]}),
        "folders with test": class_folders,
        "folders with val": with_val,
        "parquet": layouts.cifar_hub,
    },
    "tinyimagenet": {
        "official": layouts.tiny_official,
        "archive": packed(layouts.tiny_official, {"tiny-imagenet-200.zip": ["tiny-imagenet-200"]}),
        "regrouped val": tiny_regrouped,
        "folders with test": class_folders,
        "parquet": layouts.tiny_hub,
    },
    "imagenet": {
        "official": layouts.imagenet_official,
        "archives": layouts.imagenet_archives,
        "torchvision": with_val,
        "kaggle": layouts.imagenet_kaggle,
        "parquet": layouts.imagenet_hub,
    },
    "imagenet-r": {
        "official": layouts.imagenet_r_official,
        "archive": packed(layouts.imagenet_r_official, {"imagenet-r.tar": ["imagenet-r"]}),
        "folders with test": partial(class_folders, file_name="art_{}.jpg"),
    },
    "cub200": {
        "official": layouts.cub_official,
        "archive": packed(layouts.cub_official, {"CUB_200_2011.tgz": ["CUB_200_2011"]}),
        "folders with val": with_val,
        "folders without numbers": partial(class_folders, rename=lambda name: name[4:].replace("_", " ")),
        "parquet": layouts.hub_files,
    },
    "cars196": {
        "torchvision": layouts.cars_devkit,
        "doubled folders": partial(layouts.cars_devkit, doubled=True),
        "archives": packed(layouts.cars_devkit, CARS_ARCHIVES),
        "all in one": layouts.cars_all_in_one,
        "all in one, packed": packed(
            layouts.cars_all_in_one, {"car_ims.tgz": ["car_ims"], "cars_annos.mat": ["cars_annos.mat"]}
        ),
        "folders by name": partial(class_folders, rename=lambda name: name.replace("/", "-")),
        "folders by number": cars_numbered,
        "parquet": layouts.cars_hub,
    },
    "sketch345": {
        "lists": layouts.sketch_lists,
        "lists in txt": partial(layouts.sketch_lists, lists="txt"),
        "archive": packed(layouts.sketch_lists, SKETCH_ARCHIVES),
        "folders with val": partial(with_val, file_name="sketch_{}.jpg"),
        "parquet": layouts.sketch_hub,
    },
}


def assert_holds(dataset, content):
    assert tuple(dataset.class_names) == content.names
    assert loaded(dataset.load("train", 64)) == labelled(content.train)
    assert loaded(dataset.load("test", 64)) == labelled(content.test)


@pytest.mark.parametrize(("name", "layout"), [(name, layout) for name in LAYOUTS for layout in LAYOUTS[name]])
def test_every_layout_gives_the_same_labels_and_splits(name, layout, tmp_path_factory):
    root, content = tmp_path_factory.mktemp("root"), content_of(name, 4 if name == "imagenet-r" else 1)
    LAYOUTS[name][layout](content, root / "any name")
    before = sorted(root.rglob("*"))

    dataset = locate_dataset(name, root, download=False)

    assert_holds(dataset, content)
    info = DATASETS[name]
    assert dataset.deviations() == (
        f"The train split of {name} has {len(content.train):,} images instead of {info.train_count:,}.",
        f"The test split of {name} has {len(content.test):,} images instead of {info.test_count:,}.",
    )
    assert sorted(root.rglob("*")) == before


@pytest.mark.parametrize("name", [name for name in DATASETS if name.startswith("vtab-")])
def test_vtab_tasks(name, tmp_path):
    content = content_of(name)
    layouts.vtab_lists(content, tmp_path / "vtab-1k" / name.removeprefix("vtab-"))

    dataset = locate_dataset(name, tmp_path, download=False)

    assert_holds(dataset, content)
    assert loaded(dataset.load("val", 64)) == labelled(content.val)
    assert f"The val split of {name} has {len(content.val)} images instead of 200." in dataset.deviations()


def test_only_the_wanted_vtab_task_is_unpacked(tmp_path, cache):
    for task in ("kitti", "dmlab"):
        layouts.vtab_lists(content_of(f"vtab-{task}"), tmp_path / "unpacked" / "vtab-1k" / task)
    layouts.pack(tmp_path / "root" / "vtab-1k.zip", tmp_path / "unpacked", ["vtab-1k"])

    assert_holds(locate_dataset("vtab-kitti", tmp_path / "root", download=False), content_of("vtab-kitti"))
    assert not list(cache.rglob("dmlab"))


@pytest.mark.parametrize("name", sorted(set(DATASETS) - {"digits", "digits-domains", "sprites"}))
def test_class_lists_are_whole_and_unambiguous(name):
    classes = source_of(name).classes
    assert [classes.label(each, name) for each in classes.names] == list(range(DATASETS[name].classes))


@pytest.mark.parametrize(
    ("name", "label", "class_name"),
    [
        ("cifar100", 26, "crab"),
        ("imagenet", 398, "n02666196"),
        ("cub200", 0, "001.Black_footed_Albatross"),
        ("cars196", 1, "Acura RL Sedan 2012"),
        ("cars196", 173, "Ram C/V Cargo Van Minivan 2012"),
    ],
)
def test_official_labels(name, label, class_name):
    assert source_of(name).classes.names[label] == class_name


def test_sketch_keeps_its_unsorted_order():
    names = source_of("sketch345").classes.names
    assert names[names.index("tent") + 1] == "The_Eiffel_Tower"
    assert names[names.index("cello") + 1] == "cell_phone"


def test_stand_ins_have_the_asked_size(tmp_path):
    write_stand_in("cifar100", tmp_path, train_per_class=3, test_per_class=2)
    dataset = locate_dataset("cifar100", tmp_path, download=False)
    assert (len(dataset.load("train", 32)), len(dataset.load("test", 32))) == (300, 200)
