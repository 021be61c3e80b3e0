"""Where weights lie on this machine, and how they get there."""

import json
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from clbench.backbones.catalog import BackboneInfo
from clbench.download import STALL_SECONDS, download_file, explain, http_status, require_hub
from clbench.errors import InputError, MissingError
from clbench.files import cache_dir, data_root, file_digest, fingerprint, write_text

_ACCESS_ADVICE = "Check the name; for a gated or private one, accept its terms and run `hf auth login`."
_log = logging.getLogger(__name__)


def weights_dir() -> Path:
    return cache_dir() / "weights"


def weights_digest(path: Path) -> str:
    """SHA-256 of a file. One from the Hub is refused unless that is what it should be."""
    digest = _remembered_digest(path)
    if _digest_on_the_hub(path) not in (None, digest):
        raise InputError(
            f"The downloaded weights {path.resolve()} are damaged. Delete that file, and run this again."
        )
    return digest


def _remembered_digest(path: Path) -> str:
    """It is remembered while the file's path, size and time of change stay the same."""
    status = path.stat()
    key = fingerprint([str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    note = weights_dir() / "digests" / f"{key}.json"
    with suppress(OSError, ValueError, TypeError):
        digest, again = json.loads(note.read_text())
        if digest == again:  # or else the note is damaged
            return digest
    digest = file_digest(path)
    with suppress(OSError):  # a read-only cache only costs time
        write_text(note, json.dumps([digest, digest]))
    return digest


def _digest_on_the_hub(path: Path) -> str | None:
    """The Hub's cache links a file to `blobs/SHA256`, which may link on to a name that is another hash."""
    while not (path.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", path.name)):
        if not path.is_symlink():
            return None
        path = path.parent / path.readlink()
    return path.name


def published_file(info: BackboneInfo, url: str, file_name: str, *, download: bool) -> Path:
    """A checkpoint from outside the Hub. Only what can be downloaded again belongs in the cache."""
    kept = data_root() / "weights" / info.name / file_name
    cached = weights_dir() / info.name / file_name
    if kept.is_file():
        return kept
    if cached.is_file():
        if info.origin == "manual":
            _log.warning("The weights %s would be deleted with the cache. Move them to %s.", cached, kept)
        return cached
    by_hand = f"Download {url} and save it as {kept}, or pass any copy as --backbone {info.name}=FILE."
    if info.origin == "manual":
        raise MissingError(f"The weights of {info.name} can only be fetched with a browser. {by_hand}")
    if not download:
        raise MissingError(f"{_not_here(info)} Or by hand: {by_hand}")
    return download_file(url, cached, advice=by_hand)


def hub_file(info: BackboneInfo, repo: str, names: Sequence[str], *, download: bool) -> Path | None:
    """The first of `names` in a Hub repository (`ORG/REPO[@REVISION]`), or None if it has none of them."""
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    repo, _, revision = repo.partition("@")
    cached = [try_to_load_from_cache(repo, name, revision=revision or None) for name in names]
    if found := next((path for path in cached if isinstance(path, str)), None):
        return Path(found)
    if all(cached):  # the cache also remembers which files do not exist
        return None
    if not download:
        raise MissingError(_not_here(info))
    try:
        if constants.HF_HUB_OFFLINE:
            raise OSError("HF_HUB_OFFLINE is set.")
        require_hub(constants.ENDPOINT)
    except OSError as error:
        raise MissingError(
            f"The weights of {info.name} are not on this machine, and the Hugging Face Hub is out of reach: "
            f"{explain(error)} {_copy_advice(info, repo, names[0])}"
        ) from error
    for name in names:
        try:
            return Path(hf_hub_download(repo, name, revision=revision or None, etag_timeout=STALL_SECONDS))
        except Exception as error:  # the classes of network errors differ between versions of the client
            if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
                continue
            # This wrapper blames the connection, whatever went wrong.
            cause = (error.__cause__ or error) if isinstance(error, LocalEntryNotFoundError) else error
            reason = explain(cause)
            if http_status(cause) in (401, 403, 404):
                reason = str(cause).strip().partition("\n")[0] + f"\n{_ACCESS_ADVICE}"
            raise MissingError(
                f"Could not download {name} from the Hub repository {repo}: {reason}\n"
                + _copy_advice(info, repo, names[0])
            ) from error
    return None


def _not_here(info: BackboneInfo) -> str:
    return (
        f"The weights of {info.name} are not on this machine. "
        f"Get them with `clbench data fetch --backbone {info.name}`."
    )


def _copy_advice(info: BackboneInfo, repo: str, name: str) -> str:
    from huggingface_hub import constants

    if info.origin == "timm":
        by_hand = (
            f"save https://huggingface.co/{repo}/resolve/main/{name} and pass --backbone {info.name}=FILE"
        )
    else:
        by_hand = f"save the files of https://huggingface.co/{repo} in a folder and pass --backbone FOLDER"
    # A repository's own folder in the cache is not enough: it may hold only links to files beside it.
    return (
        f"On a machine with access, run `HF_HUB_CACHE=weights clbench data fetch --backbone {info.name}` "
        f"and copy everything in that folder, weights, into {constants.HF_HUB_CACHE}; or {by_hand}."
    )
