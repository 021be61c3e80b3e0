"""Layouts that several data sets come in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from clbench.data.catalog import DATASETS
from clbench.data.dataset import Dataset
from clbench.data.folders import (
    ENTRIES_TO_RECOGNISE,
    SPLIT_OF,
    TEST_NAMES,
    TRAIN_NAMES,
    VAL_NAMES,
    class_files,
    split_folders,
    subfolders,
)
from clbench.data.parquet import ParquetSplit, distinct_values, read_columns, shards
from clbench.data.source import Source
from clbench.data.splits import FileSplit, joined_files
from clbench.errors import InputError


def class_folder_split(source: Source, folder: Path) -> FileSplit | None:
    """The images of `folder`, if its sub-folders are the source's classes."""
    labels = source.match_classes(_class_names(folder), folder)
    return _folder_split(source, folder, labels) if labels else None


def training_folder_split(source: Source, folder: Path) -> FileSplit | None:
    train = split_folders(folder, TRAIN_NAMES)
    return class_folder_split(source, train[0]) if train else None


@dataclass(frozen=True)
class ClassFolders:
    """train/<class>/ beside test/<class>/ or val/<class>/."""

    test_names: Sequence[str] = TEST_NAMES + VAL_NAMES

    def __call__(self, source: Source, folder: Path) -> Dataset | None:
        for train, test in product(
            split_folders(folder, TRAIN_NAMES), split_folders(folder, self.test_names)
        ):
            labels = source.match_classes(_class_names(train), train) or {}
            names = _class_names(test)
            # Unlike the training folder, this one may lack classes: the count will then tell.
            if not labels.keys().isdisjoint(names):
                test_labels = {n: labels[n] if n in labels else source.classes.label(n, test) for n in names}
                splits = _folder_split(source, train, labels), _folder_split(source, test, test_labels)
                return source.found("class folders", folder, {"train": splits[0], "test": splits[1]})
        return None


def unsplit_class_folders(source: Source, folder: Path) -> Dataset | None:
    """<class>/, or <domain>/<class>/, for a data set without an official split."""
    domains = DATASETS[source.name].domains
    places = [folder / domain for domain in domains] or [folder]
    if folder.name.lower() in SPLIT_OF or not all(place.is_dir() for place in places):
        return None
    parts = [part for place in places if (part := class_folder_split(source, place))]
    if len(parts) < len(places):
        return None
    whole = joined_files(f"{folder} (whole)", parts, len(source.classes.names))
    return source.found("class folders", folder, {"train": whole})


def _domain_offsets(source: Source, columns: Mapping[str, list[str] | None]) -> dict[int | str, int] | None:
    """None for a data set without domains, and empty if these columns do not give its domains."""
    info = DATASETS[source.name]
    if not info.domains:
        return None
    by_name: dict[int | str, int] = {
        name: at * info.classes for at, name in enumerate(info.domains) if "domain" in columns
    }
    numbered = enumerate(columns.get("domain") or ())
    return {**by_name, **{value: by_name[name] for value, name in numbered if name in by_name}}


def _class_names(folder: Path) -> list[str]:
    return [path.name for path in subfolders(folder, ENTRIES_TO_RECOGNISE)]


def _folder_split(source: Source, folder: Path, labels: Mapping[str, int]) -> FileSplit:
    watched = [folder / name for name in labels] if DATASETS[source.name].streamed else []
    return FileSplit(str(folder), lambda: class_files(folder, labels), watched)


@dataclass(frozen=True)
class ParquetFiles:
    """The files of a Hub data set, with its columns."""

    image_column: str = "image"
    label_column: str = "label"
    train_names: Sequence[str] = TRAIN_NAMES
    test_names: Sequence[str] = TEST_NAMES
    """Empty if the files hold one split, which `train_names` names."""
    domain: str | None = None
    """Which rows to keep, if there is a `domain` column."""
    in_official_order: Callable[[Sequence[str]], bool] | None = None
    """Recognises class names that are not the official ones, but are known to be in their order."""

    def __call__(self, source: Source, folder: Path) -> Dataset | None:
        train_files, test_files = shards(folder, self.train_names), shards(folder, self.test_names)
        if not train_files or (self.test_names and not test_files):
            return None
        train = self._split(source, train_files, test_files)
        if train and not self.test_names:
            return source.found("Parquet files", folder, {"train": train})
        test = train and self._split(source, test_files, train_files)
        return (
            source.found("Parquet files", folder, {"train": train, "test": test}) if train and test else None
        )

    def _split(self, source: Source, files: Sequence[Path], others: Sequence[Path]) -> ParquetSplit | None:
        named = source.is_named_by(files[0].parent)
        try:
            columns = read_columns(files[0])
            # A split that has lost its class names is still numbered like the other one.
            names = columns.get(self.label_column) or read_columns((others or files)[0]).get(
                self.label_column
            )
        except InputError:
            if named:
                raise
            return None
        if not {self.image_column, self.label_column} <= columns.keys():
            return None
        only: tuple[str, int | str] | None = None
        if self.domain and "domain" in columns:
            domains = columns["domain"] or []
            only = "domain", domains.index(self.domain) if self.domain in domains else self.domain
        elif self.domain and not named:
            return None
        offsets = _domain_offsets(source, columns)
        if offsets == {} or not (labels := self._labels(source, files, names)):
            return None
        return ParquetSplit(files, self.image_column, self.label_column, labels, only, offsets)

    def _labels(self, source: Source, files: Sequence[Path], names: list[str] | None) -> dict[int | str, int]:
        values = range(len(names)) if names else distinct_values(files, self.label_column)
        if names and self.in_official_order and self.in_official_order(names):
            return {value: value for value in values}
        names = names or [str(value) for value in values]
        labels = source.match_classes(names, files[0].parent)
        return {value: labels[name] for value, name in zip(values, names, strict=True)} if labels else {}
