"""Download official files: resumed after a break, and kept only if their checksum is right."""

import http.client
import logging
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from clbench.errors import MissingError
from clbench.files import file_digest
from clbench.progress import progress_bar

SECONDS_TO_ANSWER = 5.0
SECONDS_OF_SILENCE = 60.0
CHUNK = 1 << 20
_GATEWAY_FAILURES = (502, 503, 504)  # How a proxy says that it is offline.
_NETWORK_ERRORS = (OSError, http.client.HTTPException)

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
        require_answer(self.origin)
        for file in self.files:
            if not (folder / file.name).is_file():
                _download(file, folder / file.name)


def hub_address() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def require_answer(url: str) -> None:
    """Fail within seconds without a network, where libraries would wait and retry for minutes."""
    for variable in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"):
        if os.environ.get(variable, "").upper() in ("1", "ON", "YES", "TRUE"):
            raise MissingError(f"{variable} is set")
    failures: list[str] = []

    def ask() -> None:
        try:
            urlopen(Request(url, method="HEAD"), timeout=SECONDS_TO_ANSWER).close()
        except HTTPError as answer:
            answer.close()
            if answer.code in _GATEWAY_FAILURES:
                failures.append(str(answer))
        except (*_NETWORK_ERRORS, ValueError) as error:
            failures.append(str(getattr(error, "reason", error)))

    # In a thread, because no socket timeout covers looking up the host's name.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(SECONDS_TO_ANSWER)
    if thread.is_alive() or failures:
        raise MissingError(f"no connection ({failures[0] if failures else 'timed out'})")


def _download(file: WebFile, target: Path) -> None:
    partial = target.with_name(f".{target.name}.part")
    _log.info("Downloading %s", file.url)
    try:
        _append_rest(file, partial)
    except _NETWORK_ERRORS as error:
        raise MissingError(f"the download of {file.name} failed ({error})") from None
    if (checksum := file_digest(partial, file.algorithm)) != file.checksum:
        partial.unlink()
        raise MissingError(f"the {file.algorithm} checksum of {file.name} is {checksum}, not {file.checksum}")
    partial.rename(target)


def _append_rest(file: WebFile, partial: Path) -> None:
    have = partial.stat().st_size if partial.exists() else 0
    headers = {"User-Agent": "clbench"} | ({"Range": f"bytes={have}-"} if have else {})
    try:
        response = urlopen(Request(file.url, headers=headers), timeout=SECONDS_OF_SILENCE)
    except HTTPError as error:
        error.close()
        if have and error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return
        raise
    if response.status != http.HTTPStatus.PARTIAL_CONTENT:
        have = 0
    total = have + int(response.headers.get("Content-Length", 0))
    with (
        response,
        partial.open("ab" if have else "wb") as copy,
        progress_bar(f"Downloading {file.name}", total, have) as advance,
    ):
        while chunk := response.read(CHUNK):
            advance(copy.write(chunk))
        if copy.tell() < total:
            raise ConnectionError("the connection broke; the next attempt continues from there")
