"""The layouts that built-in data sets come in, and how a copy in one of them is read."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any, Protocol

from clbench.data.archives import Bundle
from clbench.data.catalog import DATASETS
from clbench.data.classes import ClassList
from clbench.data.dataset import TEST_FRACTION, Dataset, SplitName
from clbench.data.folders import (
    ENTRIES_TO_RECOGNISE,
    SPLIT_OF,
    TEST_NAMES,
    TRAIN_NAMES,
    VAL_NAMES,
    class_files,
    entries,
    split_folders,
    subfolders,
)
from clbench.data.splits import EmbeddedSample, FileSplit, Sample, Split, joined_files, stamp_files
from clbench.errors import InputError

# As far up as the Hub's cache puts the name: <name>/snapshots/<revision>/data.
NAMING_LEVELS = 4

Layout = Callable[["Source", Path], Dataset | None]
"""Returns None if the folder holds something else, and raises InputError if it is a broken copy."""

ROWS_AT_ONCE = 256


class Remote(Protocol):
    @property
    def origin(self) -> str: ...

    def fetch(self, folder: Path) -> None:
        """Fill `folder` with a copy in one of the source's layouts, or raise MissingError."""


@dataclass(frozen=True)
class Source:
    name: str
    classes: ClassList
    folder_pattern: str
    """Matches folder names (in lower case, letters and digits only) that suggest this data set."""
    layouts: Sequence[Layout]
    bundles: Sequence[Bundle]
    remotes: Sequence[Remote]
    """In the order in which they are tried."""
    by_hand: str
    """How to get the data set without clbench. `{folder}` stands for where it goes."""
    check_split: Callable[[Dataset], str | None] | None = None
    download_folder: str = ""
    """If not the data set's name."""
    custom_remotes: Sequence[Remote] = ()
    """Copies that are known to make runs custom. They are tried last, and only on request."""

    def is_named_by(self, folder: Path) -> bool:
        """Whether the path suggests this data set. It decides only where the content cannot."""
        return any(re.search(self.folder_pattern, plain_name(part)) for part in folder.parts[-NAMING_LEVELS:])

    def match_classes(self, names: Sequence[str], where: Path) -> dict[str, int] | None:
        return self.classes.match(names, where, numbers=self.is_named_by(where))

    def found(self, layout: str, folder: Path, splits: Mapping[SplitName, Split]) -> Dataset:
        info, location = DATASETS[self.name], f"{layout} in {folder}"
        return Dataset(
            self.name,
            location,
            self.classes.names,
            splits,
            self.check_split,
            streamed=info.streamed,
            domains=info.domains,
        )


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


@dataclass(frozen=True)
class ParquetSplit:
    files: Sequence[Path]
    image_column: str
    label_column: str
    labels: Mapping[int | str, int]
    """The official label for each value of the label column."""
    only: tuple[str, int | str] | None = None
    """A column, and its value in the rows that belong to the data set."""
    offsets: Mapping[int | str, int] | None = None
    """What each value of the column `domain` adds to the label."""

    @property
    def identity(self) -> str:
        return f"{self.files[0]} ({self.label_column}{', domain' if self.offsets else ''})"

    def stamp(self) -> str:
        return stamp_files(self.files)

    def count(self) -> int:
        total = 0
        for path in self.files:
            with _reading(path) as file:
                if self.only:
                    total += file.read([self.only[0]]).column(0).to_pylist().count(self.only[1])
                else:
                    total += file.metadata.num_rows
        return total

    def samples(self) -> Iterator[Sample]:
        columns = [self.image_column, self.label_column, *(self.only[:1] if self.only else ())]
        columns += ["domain"] if self.offsets else []
        for path in self.files:
            with _reading(path) as file:
                batches = file.iter_batches(ROWS_AT_ONCE, columns=columns, use_threads=False)
                for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
                    if not self.only or row[self.only[0]] == self.only[1]:
                        yield self._sample(row, f"in row {number} of {path}")

    def _sample(self, row: Mapping[str, Any], name: str) -> Sample:
        image, value = row[self.image_column], row[self.label_column]
        encoded = image.get("bytes") if isinstance(image, dict) else image
        if not isinstance(encoded, bytes):
            raise InputError(f"There is no image {name}. Use files that embed their images, as the Hub's do.")
        if value not in self.labels:
            raise InputError(
                f"The label {value!r} {name} is no class of this data set. Fetch the file again."
            )
        if self.offsets and row["domain"] not in self.offsets:
            raise InputError(f"The domain {row['domain']!r} {name} is unknown. Fetch the file again.")
        label = self.labels[value] + (self.offsets[row["domain"]] if self.offsets else 0)
        sample = EmbeddedSample(name, label, encoded)
        sample.file_name = (image.get("path") or "") if isinstance(image, dict) else ""
        return sample


def shards(folder: Path, split_names: Sequence[str]) -> list[Path]:
    """The first of these splits that has files: train.parquet, train-0-of-2.parquet or train/*.parquet."""
    files = _parquet_files(folder)
    for split in split_names:
        # Cars has `test` beside `test_fog` and the like, so only a shard number may follow.
        found = [path for path in files if re.fullmatch(rf"(.+-)?{split}([-_]\d.*)?", path.stem)]
        if found := found or _parquet_files(folder / split):
            return found
    return []


def _parquet_files(folder: Path) -> list[Path]:
    listing = entries(folder, ENTRIES_TO_RECOGNISE) if folder.is_dir() else []
    return [Path(entry) for entry in listing if entry.name.endswith(".parquet")]


def read_columns(path: Path) -> dict[str, list[str] | None]:
    """Each column, with its class names if `datasets` recorded any."""
    with _reading(path) as file:
        schema = file.schema_arrow
        features = (
            json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features")
        )
        return {name: (features or {}).get(name, {}).get("names") for name in schema.names}


def distinct_values(files: Sequence[Path], column: str) -> list[Any]:
    values = set()
    for path in files:
        with _reading(path) as file:
            values.update(file.read([column]).column(0).unique().drop_null().to_pylist())
    return sorted(values)


@contextmanager
def _reading(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, OSError, ValueError, LookupError) as error:
        raise InputError(
            f"Cannot read the Parquet file {path}: {str(error).rstrip('.')}. Download it again; "
            "in a Git clone, run `git lfs pull`."
        ) from None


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


@dataclass(frozen=True)
class Portion:
    """Of each class, in the order of the SHA-256 of the file names less their suffixes."""

    share: float = 1.0
    at_most: int | None = None
    from_end: bool = False

    def of(self, ranked: list[int]) -> list[int]:
        count = max(1, round(self.share * len(ranked)))
        return (ranked[::-1] if self.from_end else ranked)[:count][: self.at_most]


def training_portion(at_most: int | None = None, share: float = 1 - TEST_FRACTION) -> Portion:
    """For a data set without an official split."""
    return Portion(share, at_most)


def held_out_portion(at_most: int | None = None) -> Portion:
    """From the other end, so that a subset tests only on images on which the whole set tests too."""
    return Portion(TEST_FRACTION, at_most, from_end=True)


@dataclass(frozen=True)
class ChosenSplit:
    whole: Split
    portion: Portion

    @property
    def identity(self) -> str:
        return f"{self.whole.identity} {self.portion}"

    def stamp(self) -> str:
        return self.whole.stamp()

    def count(self) -> int:
        return len(self._rows)

    def samples(self) -> Iterator[Sample]:
        return (sample for row, sample in enumerate(self.whole.samples()) if row in self._rows)

    @cached_property
    def _rows(self) -> set[int]:
        by_class = defaultdict(list)
        for row, sample in enumerate(self.whole.samples()):
            file = Path(sample.file_name if isinstance(sample, EmbeddedSample) else str(sample.image))
            by_class[sample.label].append((hashlib.sha256(file.stem.encode(errors="replace")).digest(), row))
        return {row for found in by_class.values() for row in self.portion.of([r for _, r in sorted(found)])}


def chosen_from(whole: Source, name: str, train: Portion, test: Portion) -> Source:
    """Both portions come from the training images where `whole` has no others."""

    def chosen(layout: Layout, _: Source, folder: Path) -> Dataset | None:
        if (copy := layout(whole, folder)) is None:
            return None
        parts = copy.splits["train"], copy.splits.get("test", copy.splits["train"])
        splits = {"train": ChosenSplit(parts[0], train), "test": ChosenSplit(parts[1], test)}
        return replace(copy, name=name, splits=splits)  # type: ignore[arg-type]

    layouts = [partial(chosen, layout) for layout in whole.layouts]
    return replace(whole, name=name, layouts=layouts, download_folder=whole.download_folder or whole.name)
