"""Downloads that are atomic, locked and checked, and that fail within seconds when offline."""

import os
import threading
import urllib.error
import urllib.request
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path

from filelock import FileLock

from clbench.errors import MissingError
from clbench.files import file_digest
from clbench.progress import progress_bar

ANSWER_SECONDS = 5.0
STALL_SECONDS = 60.0
CHUNK_BYTES = 1 << 20
TRANSFER_ERRORS = (OSError, HTTPException)

_HEADERS = {"User-Agent": "clbench"}  # some hosts refuse urllib's own


def download_file(url: str, target: Path, *, checksum: str | None = None, advice: str = "") -> Path:
    """Fetch `url` to `target`, unless that exists. A failure is a `MissingError` that ends with `advice`.

    `checksum` is `ALGORITHM:HEX`, such as `md5:eb90...`; bare hex digits are SHA-256. With one, a broken
    download resumes; without, nothing could show that the two parts belong together.
    """
    if target.is_file():
        return target
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(f".{target.name}.lock")):
            if not target.is_file():  # another process may have fetched it while we waited
                if not host_answers(url):
                    raise OSError("the server does not answer; is this machine offline?")
                fetch_checked(url, target, checksum)
    except TRANSFER_ERRORS as error:
        advice = advice or f"Download it some other way and save it as {target}."
        raise MissingError(f"Could not download {url}: {error}\n{advice}") from error
    return target


def fetch_checked(url: str, target: Path, checksum: str | None) -> None:
    """`download_file` for a caller that holds its own lock and words its own advice."""
    partial = target.with_name(f".{target.name}.part")
    algorithm, _, expected = (checksum or "").rpartition(":")
    try:
        _transfer(url, partial, partial.stat().st_size if expected and partial.exists() else 0, target.name)
    except urllib.error.HTTPError as refusal:
        refusal.close()
        if not expected or refusal.code != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # else it is all here
            raise
    if expected and (actual := file_digest(partial, algorithm or "sha256")) != expected.lower():
        partial.unlink()
        raise OSError(f"its {algorithm or 'sha256'} checksum is {actual}, not {expected}")
    partial.replace(target)


def _transfer(url: str, path: Path, start: int, label: str) -> None:
    request = urllib.request.Request(url, headers=_HEADERS | ({"Range": f"bytes={start}-"} if start else {}))
    with urllib.request.urlopen(request, timeout=STALL_SECONDS) as response:
        if response.headers.get_content_type() == "text/html":
            raise OSError("the server sent a web page instead of the file")
        start = start if response.status == HTTPStatus.PARTIAL_CONTENT else 0
        size = start + int(response.headers.get("Content-Length") or 0)
        bar = progress_bar(f"Downloading {label}", size, start)
        with path.open("ab" if start else "wb") as file, bar as advance:
            while chunk := response.read(CHUNK_BYTES):
                advance(file.write(chunk))
            file.flush()
            os.fsync(file.fileno())
            if file.tell() < size:
                raise OSError(f"the connection closed after {file.tell():,} of {size:,} bytes")


def host_answers(url: str) -> bool:
    """Whether the server gives any HTTP answer, even a refusal, within `ANSWER_SECONDS`."""
    answered = threading.Event()

    def ask() -> None:
        try:
            request = urllib.request.Request(url, headers=_HEADERS, method="HEAD")
            urllib.request.urlopen(request, timeout=ANSWER_SECONDS).close()
        except urllib.error.HTTPError as refusal:
            refusal.close()
            if refusal.code in (502, 503, 504):  # a proxy that cannot get through
                return
        except TRANSFER_ERRORS:
            return
        answered.set()

    # A socket's timeout covers neither the name look-up nor the sum over a host's addresses.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(ANSWER_SECONDS)
    return answered.is_set()


def hub_reachable() -> bool:
    """Ask this before a Hugging Face client call: offline, those retry or wait for minutes."""
    from huggingface_hub import constants

    return not constants.HF_HUB_OFFLINE and host_answers(constants.ENDPOINT)
