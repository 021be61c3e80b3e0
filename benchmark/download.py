"""Downloads that are atomic, locked, resumed and checked, and that fail within seconds when offline."""

import logging
import os
import ssl
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.parse import urlsplit

from filelock import FileLock

from clbench.errors import MissingError
from clbench.files import file_digest
from clbench.progress import progress_bar

ANSWER_SECONDS = 5.0
"""Without a connection by then, the machine counts as offline."""
SLOW_FACTOR = 6
"""A server that has accepted the connection may take this many times as long to answer."""
STALL_SECONDS = 60.0
RETRY_PAUSES: Sequence[float] = (1, 2, 4, 8, 15)
CHUNK_BYTES = 1 << 20
TRANSFER_ERRORS = (OSError, HTTPException)

_HEADERS = {"User-Agent": "clbench"}  # some hosts refuse urllib's own
_GATEWAY_CODES = (502, 503, 504)
_log = logging.getLogger(__name__)


def download_file(url: str, target: Path, *, checksum: str | None = None, advice: str = "") -> Path:
    """Fetch `url` to `target`, unless that exists. A failure is a `MissingError` that ends with `advice`.

    `checksum` is `ALGORITHM:HEX`, such as `md5:eb90...`; bare hex digits are SHA-256. A broken download
    resumes if that, or the server's ETag or date, can show that the two parts belong together.
    """
    if target.is_file():
        return target
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(f".{target.name}.lock")):
            if not target.is_file():  # another process may have fetched it while we waited
                require_server(url)
                fetch_checked(url, target, checksum)
    except TRANSFER_ERRORS as error:
        advice = advice or f"Download it some other way and save it as {target}."
        raise MissingError(f"Could not download {url}: {explain(error)}\n{advice}") from error
    return target


def fetch_checked(url: str, target: Path, checksum: str | None) -> None:
    """`download_file` for a caller that holds its own lock and words its own advice."""
    partial, version = (target.with_name(f".{target.name}.{suffix}") for suffix in ("part", "version"))
    algorithm, _, expected = (checksum or "").rpartition(":")
    _retry(lambda: _transfer(url, partial, None if expected else version, target.name), RETRY_PAUSES, partial)
    if expected and (actual := file_digest(partial, algorithm or "sha256")) != expected.lower():
        partial.unlink()
        raise OSError(f"its {algorithm or 'sha256'} checksum is {actual}, not {expected}")
    partial.replace(target)
    version.unlink(missing_ok=True)


def _transfer(url: str, path: Path, version: Path | None, label: str) -> None:
    """`version` is a file that notes which version `path` is a part of. A checksum makes it needless."""
    noted = version.read_text() if version and version.exists() else ""
    start = _size(path) if noted or not version else 0
    request = urllib.request.Request(url, headers=_HEADERS | ({"Range": f"bytes={start}-"} if start else {}))
    try:
        response = urllib.request.urlopen(request, timeout=STALL_SECONDS)
    except HTTPError as refusal:
        refusal.close()
        if not start or refusal.code != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            raise
        if not version:  # it is all here, unless the checksum says otherwise
            return None
        path.unlink()
        return _transfer(url, path, version, label)
    with response:
        if response.headers.get_content_type() == "text/html":
            raise OSError("the server sent a web page instead of the file")
        start = start if response.status == HTTPStatus.PARTIAL_CONTENT else 0
        served = response.headers.get("ETag") or response.headers.get("Last-Modified") or ""
        if version and served != noted:
            path.unlink(missing_ok=True)
            version.write_text(served)
            if start:
                response.close()
                return _transfer(url, path, version, label)
        return _save(response, path, start, label)


def _save(response: HTTPResponse, path: Path, start: int, label: str) -> None:
    size = start + int(response.headers.get("Content-Length") or 0)
    bar = progress_bar(f"Downloading {label}", size, start)
    with path.open("ab" if start else "wb") as file, bar as advance:
        while chunk := response.read1(CHUNK_BYTES):  # `read` would lose what came just before a break
            advance(file.write(chunk))
        file.flush()
        os.fsync(file.fileno())
        if file.tell() < size:
            raise ConnectionError(f"the connection closed after {file.tell():,} of {size:,} bytes")


def _size(path: Path | None) -> int:
    return path.stat().st_size if path and path.exists() else 0


def _retry(attempt: Callable[[], None], pauses: Sequence[float], growing: Path | None = None) -> None:
    """Try again after each pause. They start over whenever `growing` gets larger than it has ever been."""
    most, left = _size(growing), iter(pauses)
    while True:
        try:
            return attempt()
        except TRANSFER_ERRORS as error:
            if _size(growing) > most:
                most, left = _size(growing), iter(pauses)
            if not _may_pass(error) or (pause := next(left, None)) is None:
                raise
            _log.info("Trying again in %g s: %s", pause, error)
            time.sleep(pause)


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, HTTPError):
        return error.code in (408, 429, 500, *_GATEWAY_CODES)
    passing = (URLError, ConnectionError, TimeoutError, ssl.SSLError, HTTPException)
    return isinstance(error, passing) and not _rejected_certificate(error)


def require_server(url: str) -> None:
    """Raise one of `TRANSFER_ERRORS` unless the server gives an HTTP answer, even a refusal.

    Every download asks here first, so this is where offline mode stops them all.
    """
    if variable := next(filter(is_switched_on, ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")), None):
        raise OSError(f"{variable} is set, so no download is tried.")
    _retry(lambda: _probe(url), RETRY_PAUSES[:2])


def is_switched_on(variable: str) -> bool:
    """As the Hugging Face libraries read their variables."""
    return os.environ.get(variable, "").upper() in ("1", "ON", "YES", "TRUE")


def _probe(url: str) -> None:
    host, patience = urlsplit(url).hostname, SLOW_FACTOR * ANSWER_SECONDS
    connected = threading.Event()
    outcome: Future[None] = Future()

    def ask() -> None:
        try:
            request = urllib.request.Request(url, headers=_HEADERS, method="HEAD")
            _watched_opener(connected).open(request, timeout=2 * patience).close()
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    # A socket's timeout covers neither the name look-up nor the sum over a host's addresses.
    threading.Thread(target=ask, daemon=True).start()
    wait([outcome], ANSWER_SECONDS)
    if not connected.is_set():
        error = outcome.exception() if outcome.done() else None
        why = getattr(error, "reason", error) or f"none within {ANSWER_SECONDS:g} s"
        raise OSError(
            f"no connection to {host} ({why}). If this machine is not offline, check its proxy settings, "
            "or try again later."
        )
    if not outcome.done():
        _log.info("%s is slow to answer; waiting up to %g s.", host, patience)
    if not wait([outcome], patience - ANSWER_SECONDS).done:
        raise OSError(
            f"{host} accepted the connection but did not answer within {patience:g} s. Try again later, or "
            "check whether a firewall or proxy holds it up."
        )
    try:
        outcome.result()
    except HTTPError as refusal:
        refusal.close()
        if refusal.code in _GATEWAY_CODES:
            raise


def _watched_opener(connected: threading.Event) -> urllib.request.OpenerDirector:
    """Sets `connected` once the server is reached, before TLS. That tells a slow server from no network."""

    class Plain(HTTPConnection):
        def connect(self) -> None:
            super().connect()
            connected.set()

    class Secure(HTTPSConnection, Plain):
        pass

    class Handler(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
        def http_open(self, req: urllib.request.Request) -> HTTPResponse:
            return self.do_open(Plain, req)

        def https_open(self, req: urllib.request.Request) -> HTTPResponse:
            return self.do_open(Secure, req)

    return urllib.request.build_opener(Handler)


def require_hub(endpoint: str) -> None:
    """Call this before a Hugging Face client: offline, those retry or wait for minutes."""
    from huggingface_hub import constants, get_session

    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        if name not in os.environ:  # the client's own 10 seconds are too few for a slow server
            setattr(constants, name, int(STALL_SECONDS))
    try:
        require_server(endpoint)
    except TRANSFER_ERRORS as error:
        if _rejected_certificate(error):  # the client may trust other authorities than urllib does
            with suppress(Exception):
                get_session().head(endpoint, timeout=STALL_SECONDS)
                return
        raise


def explain(error: BaseException) -> str:
    """The cause of a failed download and its fix, however deeply a library has wrapped it."""
    if rejection := _rejected_certificate(error):
        return (
            f"the server's certificate was rejected ({getattr(rejection, 'verify_message', rejection)}). "
            "If a proxy signs your traffic, or Python has no root certificates, set SSL_CERT_FILE and "
            "REQUESTS_CA_BUNDLE to a PEM file of the authorities to trust. Else check this machine's clock."
        )
    if isinstance(error, HTTPError) and error.code in _GATEWAY_CODES:
        return f"the server, or a proxy before it, is unavailable ({error}). Try again later."
    if any(isinstance(cause, TimeoutError) for cause in _causes(error)):
        return "the server stopped answering. Run the command again to continue."
    if _may_pass(error):
        return f"{error}. Run the command again to continue."
    return " ".join(str(error).split()) or type(error).__name__


def _rejected_certificate(error: BaseException) -> BaseException | None:
    return next((cause for cause in _causes(error) if isinstance(cause, ssl.SSLCertVerificationError)), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
