"""Writers of each layout that a data set comes in. All take (content, folder)."""

import hashlib
import io
import itertools
import json
import pickle
import tarfile
import zipfile
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from clbench.data.locate import source_of
from support.data_images import generate, put, put_lines, write_tree


class Content(NamedTuple):
    names: tuple
    train: list
    test: list
    val: list


@cache
def content_of(name, train_per_class=1, test_per_class=1):
    names = source_of(name).classes.names
    size = 32 if name == "cifar100" else 8
    train, test = (
        generate(len(names), train_per_class, 0, size),
        generate(len(names), test_per_class, 1, size),
    )
    if name == "imagenet-r":
        train = [_renumbered(picture, names, late=False) for picture in train]
        test = [_renumbered(picture, names, late=True) for picture in test]
    return Content(names, train, test, generate(len(names), 1, 2) if name.startswith("vtab") else [])


def _renumbered(picture, wnids, late):
    """Pick a file name that DualPrompt's order puts in its late or its early half."""
    for number in itertools.count(picture.number * 100):
        key = f"test{wnids[picture.label]}_art_{number}.jpg"
        if (hashlib.md5(key.encode()).hexdigest() >= "8") == late:
            return picture._replace(number=number)


def class_folders(content, folder, test="test", rename=str, file_name="{}.png"):
    names = [rename(name) for name in content.names]
    write_tree(folder / "train", content.train, names, file_name)
    write_tree(folder / test, content.test, names, file_name)


def write_parquet(path, pictures, image_column, columns):
    """`columns` maps each further column to (values, class names or None)."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    image_type = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    arrays = {image_column: pa.array([{"bytes": picture.encoded} for picture in pictures], image_type)}
    features = {image_column: {"_type": "Image"}}
    for column, (values, names) in columns.items():
        arrays[column] = pa.array(values)
        text = {"dtype": "string", "_type": "Value"}
        features[column] = {"names": list(names), "_type": "ClassLabel"} if names else text
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table(arrays, metadata=metadata), path, row_group_size=100)


def hub_files(content, folder, test="test", columns=("image", "label"), names=None, order=None):
    """Two training shards and one of test. `order` lists the official labels in the copy's own order."""
    order = order or range(len(content.names))
    names = [(names or content.names)[label] for label in order]
    parts = {"train-00000-of-00002": content.train[::2], "train-00001-of-00002": content.train[1::2]}
    for stem, pictures in (parts | {f"{test}-00000-of-00001": content.test}).items():
        labels = [order.index(picture.label) for picture in pictures]
        write_parquet(
            folder / "data" / f"{stem}.parquet", pictures, columns[0], {columns[1]: (labels, names)}
        )


def drop_class_names(paths):
    """As tools other than `datasets` do when they write a Parquet file again."""
    import pyarrow.parquet as pq

    for path in list(paths):
        pq.write_table(pq.read_table(path, use_threads=False).replace_schema_metadata(), path)


def packed(write, archives):
    """Turn a writer into one that leaves only archives. `archives` maps each name to the paths in it."""

    def write_packed(content, folder):
        with TemporaryDirectory() as temporary:
            write(content, Path(temporary))
            for name, members in archives.items():
                pack(folder / name, Path(temporary), members)

    return write_packed


def pack(archive, base, members):
    archive.parent.mkdir(parents=True, exist_ok=True)
    files = [path for member in members for path in (base / member, *(base / member).rglob("*"))]
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive, "w") as file:
            for path in files:
                file.write(path, path.relative_to(base))
    elif archive.suffix in (".tar", ".tgz", ".gz"):
        with tarfile.open(archive, "w" if archive.suffix == ".tar" else "w:gz") as file:
            for path in files:
                file.add(path, path.relative_to(base), recursive=False)
    else:
        put(archive, files[0].read_bytes())


def write_mat(path, **variables):
    """Each variable is (field names, rows), and is saved as a MATLAB struct array."""
    from scipy.io import savemat

    path.parent.mkdir(parents=True, exist_ok=True)
    arrays = {
        name: np.array(rows, [(f, object) for f in fields]) for name, (fields, rows) in variables.items()
    }
    savemat(path, arrays)


def python2_pickle(value):
    """As Python 2 wrote them: text and array contents are both 8-bit strings."""

    class Pickler(pickle._Pickler):
        def save_string(self, text):
            raw = text.encode() if isinstance(text, str) else text
            self.write(pickle.BINSTRING + len(raw).to_bytes(4, "little") + raw)

        dispatch = pickle._Pickler.dispatch | {str: save_string, bytes: save_string}

    buffer = io.BytesIO()
    Pickler(buffer, protocol=2).dump(value)
    return buffer.getvalue().replace(b"cnumpy._core.", b"cnumpy.core.")


def cifar_pickles(content, folder, dumps=python2_pickle):
    for split, pictures in (("train", content.train), ("test", content.test)):
        data = np.stack([picture.pixels.transpose(2, 0, 1).ravel() for picture in pictures])
        batch = {"data": data, "fine_labels": [picture.label for picture in pictures], "batch_label": split}
        put(folder / "cifar-100-python" / split, dumps(batch))
    put(folder / "cifar-100-python" / "meta", dumps({"fine_label_names": list(content.names)}))


def cifar_hub(content, folder):
    names = ["cra" if name == "crab" else name for name in content.names]
    hub_files(content, folder, columns=("img", "fine_label"), names=names)


def tiny_official(content, folder):
    folder /= "tiny-imagenet-200"
    write_tree(folder / "train", content.train, content.names, "images/{}.JPEG")
    for wnid in content.names:
        put(folder / "train" / wnid / f"{wnid}_boxes.txt", "0 0 7 7\n")
    for picture in content.test:
        put(folder / "val" / "images" / f"val_{picture.number}.JPEG", picture.encoded)
    rows = (f"val_{p.number}.JPEG\t{content.names[p.label]}\t0\t0\t7\t7" for p in content.test)
    put_lines(folder / "val" / "val_annotations.txt", rows)
    put_lines(folder / "wnids.txt", reversed(content.names))
    put(folder / "test" / "images" / "test_0.JPEG", content.test[0].encoded)


def tiny_hub(content, folder):
    other_ids = {"n02666196": "n02666347", "n02190166": "n03373237", "n07747607": "n14991210"}
    names = [other_ids.get(name, name) for name in content.names]
    hub_files(content, folder, "valid", names=names, order=sorted(range(200), key=names.__getitem__))


def _imagenet_images(content, folder):
    write_tree(folder / "train", content.train, content.names, "{}.JPEG")
    stems = [f"ILSVRC2012_val_{index + 1:08}" for index in range(len(content.test))]
    for stem, picture in zip(stems, content.test, strict=True):
        put(folder / "val" / f"{stem}.JPEG", picture.encoded)
    return stems


def imagenet_official(content, folder):
    _imagenet_images(content, folder)
    data = folder / "ILSVRC2012_devkit_t12" / "data"
    leaves = [(1000 - label, wnid, "words", "gloss", 0) for label, wnid in enumerate(content.names)]
    fields = ("ILSVRC2012_ID", "WNID", "words", "gloss", "num_children")
    write_mat(data / "meta.mat", synsets=(fields, [*leaves, (1001, "n00001740", "entity", "gloss", 2)]))
    put_lines(data / "ILSVRC2012_validation_ground_truth.txt", (1000 - p.label for p in content.test))


def imagenet_archives(content, folder):
    with TemporaryDirectory() as temporary:
        base = Path(temporary)
        imagenet_official(content, base)
        for wnid in content.names:
            pack(base / "inner" / f"{wnid}.tar", base / "train" / wnid, ["."])
        pack(folder / "ILSVRC2012_img_train.tar", base / "inner", ["."])
        pack(folder / "ILSVRC2012_img_val.tar", base / "val", ["."])
        pack(folder / "ILSVRC2012_devkit_t12.tar.gz", base, ["ILSVRC2012_devkit_t12"])


def imagenet_kaggle(content, folder):
    stems = _imagenet_images(content, folder / "ILSVRC" / "Data" / "CLS-LOC")
    rows = [f"{stem},{content.names[p.label]} 0 0 7 7 " for stem, p in zip(stems, content.test, strict=True)]
    put_lines(folder / "LOC_val_solution.csv", ["ImageId,PredictionString", *reversed(rows)])


def imagenet_hub(content, folder):
    lemmas = {0: "tench, Tinca tinca", 397: "puffer, pufferfish", 398: "abacus"}
    hub_files(
        content, folder, "validation", names=[lemmas.get(label, f"thing {label}") for label in range(1000)]
    )


def imagenet_r_official(content, folder):
    write_tree(folder / "imagenet-r", content.train + content.test, content.names, "art_{}.jpg")
    put(folder / "imagenet-r" / "README.txt", "Renditions.\n")


def imagenet_r_hub(content, folder):
    pictures = content.train + content.test
    wnids = [content.names[picture.label] for picture in pictures]
    columns = {"wnid": (wnids, None), "class_name": (["name"] * len(wnids), None)}
    write_parquet(folder / "test" / "test-00000-of-00001.parquet", pictures, "image", columns)
    config = "- config_name: test\n  data_files:\n  - split: test\n    path: test/test-*"
    put(folder / "README.md", f"---\nconfigs:\n{config}\n---\n")


def cub_official(content, folder):
    folder /= "CUB_200_2011"
    rows = list(enumerate([(p, 1) for p in content.train] + [(p, 0) for p in content.test], start=1))
    write_tree(folder / "images", content.train + content.test, content.names, "{}.jpg")
    put_lines(folder / "images.txt", (f"{i} {content.names[p.label]}/{p.number}.jpg" for i, (p, _) in rows))
    put_lines(folder / "image_class_labels.txt", (f"{i} {p.label + 1}" for i, (p, _) in reversed(rows)))
    put_lines(folder / "train_test_split.txt", (f"{i} {train}" for i, (_, train) in rows))


def cars_devkit(content, folder, doubled=False):
    listings = {"train": "devkit/cars_train_annos.mat", "test": "cars_test_annos_withlabels.mat"}
    for split, pictures in (("train", content.train), ("test", content.test)):
        images = folder.joinpath(*[f"cars_{split}"] * (1 + doubled))
        rows = [(1, p.label + 1, f"{index + 1:05}.jpg") for index, p in enumerate(pictures)]
        for (*_, name), picture in zip(rows, pictures, strict=True):
            put(images / name, picture.encoded)
        write_mat(folder / listings[split], annotations=(("bbox_x1", "class", "fname"), rows))


def cars_all_in_one(content, folder):
    rows = []
    for test, pictures in enumerate((content.train, content.test)):
        for picture in pictures:
            rows.append((f"car_ims/{picture.number:06}.jpg", 1, picture.label + 1, test))
            put(folder / rows[-1][0], picture.encoded)
    write_mat(folder / "cars_annos.mat", annotations=(("relative_im_path", "bbox_x1", "class", "test"), rows))


def cars_hub(content, folder):
    hub_files(content, folder)
    put(folder / "data" / "gaussian_noise-00000-of-00001.parquet", "a split that must not be read")
    splits = ("train", "test", "gaussian_noise")
    files = "".join(f"  - split: {split}\n    path: data/{split}-*\n" for split in splits)
    put(folder / "README.md", f"---\nconfigs:\n- config_name: default\n  data_files:\n{files}---\n")


def _write_list(listing, base, pictures, path_of):
    for picture in pictures:
        put(base / path_of(picture), picture.encoded)
    put_lines(listing, (f"{path_of(picture)} {picture.label}" for picture in pictures))


def sketch_lists(content, folder, lists="."):
    for split, pictures in (("train", content.train), ("test", content.test)):
        listing = folder / lists / f"sketch_{split}.txt"
        _write_list(
            listing, folder, pictures, lambda p: f"sketch/{content.names[p.label]}/sketch_{p.number}.jpg"
        )


def sketch_hub(content, folder):
    domains = ("clipart", "infograph", "painting", "quickdraw", "real", "sketch")
    for split, sketches in (("train", content.train), ("test", content.test)):
        others = generate(5, 2, seed=7)
        for shard, (pictures, domain) in enumerate(
            [(others, [0] * 10), (others + sketches, [4] * 10 + [5] * len(sketches))]
        ):
            columns = {"label": ([p.label for p in pictures], content.names), "domain": (domain, domains)}
            write_parquet(
                folder / "data" / f"{split}-0000{shard}-of-00002.parquet", pictures, "image", columns
            )


def vtab_lists(content, folder):
    for split, pictures in (("train800", content.train), ("val200", content.val), ("test", content.test)):
        _write_list(
            folder / f"{split}.txt", folder, pictures, lambda p, s=split: f"images/{s}/{p.number:06}.jpg"
        )
