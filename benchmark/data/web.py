"""A data set's official files on the web."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from clbench.download import TRANSFER_ERRORS, explain, fetch_checked, is_switched_on
from clbench.errors import MissingError

_log = logging.getLogger(__name__)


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
                _log.info("Downloading %s", file.url)
                try:
                    fetch_checked(file.url, folder / file.name, f"{file.algorithm}:{file.checksum}")
                except TRANSFER_ERRORS as error:
                    raise MissingError(f"the download of {file.name} failed: {explain(error)}") from None


def hub_address() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def require_data_downloads() -> None:
    if is_switched_on("HF_DATASETS_OFFLINE"):
        raise MissingError("HF_DATASETS_OFFLINE is set")
