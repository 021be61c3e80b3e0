"""Downloads that are atomic, locked and checked, and that fail within seconds when offline."""

import hashlib
import threading
import urllib.error
import urllib.request
from http.client import HTTPException
from pathlib import Path

from filelock import FileLock

from clbench.errors import MissingError
from clbench.files import atomic_path
from clbench.progress import progress_bar

ANSWER_SECONDS = 5.0
STALL_SECONDS = 60.0
CHUNK_BYTES = 1 << 20


def download_file(url: str, target: Path, *, checksum: str | None = None, advice: str = "") -> Path:
    """Fetch `url` to `target`, unless that exists. A failure is a `MissingError` that ends with `advice`.

    `checksum` is `ALGORITHM:HEX`, such as `md5:eb90...`; bare hex digits are SHA-256.
    """
    if target.is_file():
        return target
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(f".{target.name}.lock")):
            if not target.is_file():  # another process may have fetched it while we waited
                if not host_answers(url):
                    raise OSError("the server does not answer; is this machine offline?")
                with atomic_path(target) as temporary:
                    _transfer(url, temporary, target.name, checksum)
    except (OSError, HTTPException) as error:
        advice = advice or f"Download it some other way and save it as {target}."
        raise MissingError(f"Could not download {url}: {error}\n{advice}") from error
    return target


def _transfer(url: str, path: Path, label: str, checksum: str | None) -> None:
    algorithm, _, expected = (checksum or "").rpartition(":")
    digest = hashlib.new(algorithm or "sha256")
    with urllib.request.urlopen(url, timeout=STALL_SECONDS) as response, path.open("wb") as file:
        if response.headers.get_content_type() == "text/html":
            raise OSError("the server sent a web page instead of the file")
        size = int(response.headers.get("Content-Length") or 0)
        with progress_bar(f"Downloading {label}", size) as advance:
            while chunk := response.read(CHUNK_BYTES):
                file.write(chunk)
                digest.update(chunk)
                advance(len(chunk))
        if file.tell() < size:
            raise OSError(f"the connection closed after {file.tell():,} of {size:,} bytes")
    if expected and digest.hexdigest() != expected.lower():
        raise OSError(f"its {digest.name} checksum is {digest.hexdigest()}, not {expected}")


def host_answers(url: str) -> bool:
    """Whether the server gives any HTTP answer, even a refusal, within `ANSWER_SECONDS`."""
    answered = threading.Event()

    def ask() -> None:
        try:
            urllib.request.urlopen(urllib.request.Request(url, method="HEAD"), timeout=ANSWER_SECONDS).close()
        except urllib.error.HTTPError as refusal:
            refusal.close()
        except (OSError, HTTPException):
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
