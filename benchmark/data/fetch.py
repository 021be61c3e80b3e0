"""Download a data set from the first of its remotes that works."""

import logging
import os
import shutil
from pathlib import Path

from clbench.data.dataset import Dataset
from clbench.data.hub import HubCopy
from clbench.data.packs import exclusive
from clbench.data.search import best_copy
from clbench.data.source import Source
from clbench.errors import MissingError
from clbench.files import cache_dir, default_data_root, fingerprint

_ON_REQUEST = (
    "not used, since it would make every run custom. To take it anyway, run `clbench data fetch` with "
    "--allow-custom (in Python, `clbench.fetch_data` with allow_custom=True)."
)
_log = logging.getLogger(__name__)


def spare_folder() -> Path:
    """Takes the downloads that the data root cannot."""
    return cache_dir() / "downloads"


def home_folder(source: Source, root: Path) -> Path:
    return root / (source.download_folder or source.name)


def fetch(source: Source, root: Path, *, allow_custom: bool = False) -> Dataset:
    """Raises MissingError with the reason of each remote, one to a line."""
    places = [home_folder(source, root), home_folder(source, spare_folder())]
    # Whoever has named a cache but no data root, as on a cluster, may have no room in their home folder.
    prefers_cache = root == default_data_root() and bool(os.environ.get("CLBENCH_CACHE"))
    target = places[0] if _is_free(places[0]) and not prefers_cache else places[1]
    failures = []
    with exclusive(target):
        # Another process may have fetched it while this one waited.
        if copy := best_copy(source, places):
            return copy
        for remote in (*source.remotes, *source.custom_remotes):
            if remote in source.custom_remotes and not allow_custom:
                failures.append(f"{remote.origin}: {_ON_REQUEST}")
                continue
            partial = target.with_name(f".{target.name}.{fingerprint(remote.origin)[:8]}.partial")
            partial.mkdir(exist_ok=True)
            try:
                remote.fetch(partial)
            except MissingError as error:
                failures.append(f"{remote.origin}: {error}")
                if not any(partial.iterdir()):
                    partial.rmdir()
                continue
            if target == places[1]:
                shutil.rmtree(target, ignore_errors=True)
            elif target.is_dir():
                # It is empty, but Windows replaces no folder.
                target.rmdir()
            partial.replace(target)
            if copy := best_copy(source, [target]):
                # A Hub copy that stands in for the official files may have changed since we looked.
                if failures and isinstance(remote, HubCopy) and not allow_custom and copy.deviations():
                    failures.append(f"{remote.origin}: {' '.join(copy.deviations())} It is {_ON_REQUEST}")
                    target.replace(partial)
                    continue
                for failure in failures:
                    _log.warning("Used %s, after a failure with %s", remote.origin, failure)
                return copy
            shutil.rmtree(target)
            failures.append(f"{remote.origin}: its classes or files are not those of {source.name}")
    raise MissingError("\n".join(f"  {failure}" for failure in failures))


def _is_free(folder: Path) -> bool:
    """Whether a download can go there without touching anything of the user's."""
    if folder.is_symlink() or folder.is_file() or any(folder.glob("*")):
        return False
    nearest = next(parent for parent in folder.absolute().parents if os.path.lexists(parent))
    # The mode is checked too, because the superuser may write even where the owner forbade it.
    return nearest.is_dir() and bool(nearest.stat().st_mode & 0o222) and os.access(nearest, os.W_OK)
