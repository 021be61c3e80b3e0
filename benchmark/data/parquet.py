"""Parquet files as the Hugging Face Hub stores them, read without the `datasets` library."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clbench.data.folders import ENTRIES_TO_RECOGNISE, entries
from clbench.data.splits import EmbeddedSample, Sample, stamp_files
from clbench.errors import InputError

ROWS_AT_ONCE = 256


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
