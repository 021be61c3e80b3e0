"""Where a data set is downloaded from: its official files, or a copy on the Hugging Face Hub."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from clbench.data.layouts import ROWS_AT_ONCE, ParquetFiles
from clbench.download import TRANSFER_ERRORS, explain, fetch_checked, is_switched_on, require_hub
from clbench.errors import MissingError
from clbench.files import atomic_path
from clbench.progress import progress_bar

log = logging.getLogger(__name__)


class WebFile(NamedTuple):
    url: str
    checksum: str
    algorithm: str = "sha256"

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2].partition("?")[0]


@dataclass(frozen=True)
class WebFiles:
    files: Sequence[WebFile]

    @property
    def origin(self) -> str:
        return self.files[0].url

    def fetch(self, folder: Path) -> None:
        require_data_downloads()
        for file in self.files:
            if not (folder / file.name).is_file():
                log.info("Downloading %s", file.url)
                try:
                    fetch_checked(file.url, folder / file.name, f"{file.algorithm}:{file.checksum}")
                except TRANSFER_ERRORS as error:
                    raise MissingError(f"the download of {file.name} failed: {explain(error)}") from None


def hub_address() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def require_data_downloads() -> None:
    if is_switched_on("HF_DATASETS_OFFLINE"):
        raise MissingError("HF_DATASETS_OFFLINE is set")


@dataclass(frozen=True)
class HubCopy:
    repository: str
    layout: ParquetFiles
    splits: Sequence[str] = ("train", "test")
    revision: str | None = None
    config: str | None = None

    @property
    def origin(self) -> str:
        return f"{self.repository} on the Hugging Face Hub"

    def fetch(self, folder: Path) -> None:
        require_data_downloads()
        try:
            require_hub(hub_address())
            log.info("Downloading %s", self.origin)
            for split in self.splits:
                self._copy_split(split, folder)
        except MissingError:
            raise
        except Exception as error:  # `datasets` passes on the errors of several HTTP and file libraries.
            raise MissingError(explain(error)) from error

    def _copy_split(self, split: str, folder: Path) -> None:
        """Shard by shard, so that a broken download continues where it stopped."""
        stream = self._stream(split)
        count = stream.num_shards
        with progress_bar(f"Downloading {self.repository} {split}", count) as advance:
            for index in range(count):
                target = folder / f"{split}-{index:05}-of-{count:05}.parquet"
                if not target.exists():
                    _write_parquet(stream.shard(count, index), target)
                advance(1)

    def _stream(self, split: str) -> Any:
        """Streaming reads only this split's files, and leaves no second copy in another cache."""
        import datasets

        def load(**options: Any) -> Any:
            return datasets.load_dataset(
                self.repository, self.config, split=split, revision=self.revision, streaming=True, **options
            )

        stream, layout = load(), self.layout
        features = stream.features or {}
        columns = [layout.image_column, layout.label_column, *(["domain"] if layout.domain else [])]
        if not set(columns) <= set(features) or not isinstance(features[columns[0]], datasets.Image):
            raise MissingError(
                f"it should have the columns {columns}, images first, but has {list(features)}"
            )
        if layout.domain:
            stream = load(filters=[("domain", "==", features["domain"].str2int(layout.domain))])
        return stream.select_columns(columns).cast_column(layout.image_column, datasets.Image(decode=False))


def _write_parquet(stream: Any, target: Path) -> None:
    from pyarrow.parquet import ParquetWriter

    schema = stream.features.arrow_schema
    with atomic_path(target) as temporary, ParquetWriter(temporary, schema) as writer:
        for table in stream.with_format("arrow").iter(ROWS_AT_ONCE):
            writer.write_table(table.select(schema.names).cast(schema))
