"""The way in: from a name or a path to a Dataset."""

import logging
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pathlib import Path

from clbench.data.catalog import DATASETS, PILOT_PREFIX, VTAB_PREFIX
from clbench.data.dataset import Dataset
from clbench.data.fetch import fetch, home_folder, spare_folder
from clbench.data.own import own_dataset
from clbench.data.search import best_copy, candidate_folders
from clbench.data.source import Source
from clbench.data.sources.digits import bundled_digits, digits_in_domains
from clbench.data.sources.pilot import pilot_source
from clbench.data.sources.sprites import rendered_sprites
from clbench.data.sources.vtab import vtab_source
from clbench.errors import InputError, MissingError, unknown_name
from clbench.files import cache_dir, default_data_root

BUNDLED = {"digits": bundled_digits, "digits-domains": digits_in_domains, "sprites": rendered_sprites}

_log = logging.getLogger(__name__)


def locate_dataset(
    name: str, root: Path, *, download: bool, allow_custom: bool = False, by_domain: bool = False
) -> Dataset:
    """Find a built-in data set under `root`, or open the user's folder or CSV at the path `name`.

    The network is used only with `download`, and only if there is no local copy. `allow_custom` lets a
    failed download fall back on a copy that makes runs custom. `by_domain` reads own images as domains.
    """
    if name in BUNDLED:
        return BUNDLED[name]()
    if name not in DATASETS:
        path = Path(name).expanduser()
        if len(path.parts) <= 1 and not path.suffix and not (name and path.exists()):
            raise unknown_name(
                "data set", name, DATASETS, "For your own images, give a folder or a CSV file."
            )
        return own_dataset(path, by_domain=by_domain)
    if root.is_file():
        raise InputError(f"The data root {root} is a file. Give the folder that holds it.")
    source = source_of(name)
    by_hand = source.by_hand.format(folder=home_folder(source, root))
    if copy := best_copy(source, _places(source, root)):
        # Apart from the deviation, whose words are part of a run's id.
        if source.custom_remotes and source.check_split and source.check_split(copy):
            _log.warning(
                "For the standard split of %s, move the %s out of the data root and the cache, and run "
                "`clbench data fetch --benchmark NAME`. %s",
                *(name, copy.location, by_hand),
            )
        return copy
    if not source.remotes:
        raise MissingError(f"{_not_found(source, root)} It has no public download.\n{by_hand}")
    if not download:
        raise MissingError(
            f"{_not_found(source, root)}\nPoint --data-root at a copy, or download it with "
            f"`clbench data fetch --benchmark NAME` (or `--suite NAME`).\n{by_hand}"
        )
    try:
        return fetch(source, root, allow_custom=allow_custom)
    except MissingError as error:
        raise MissingError(
            f"{_not_found(source, root)} It could not be downloaded:\n{error}\n{by_hand}"
        ) from error


def class_names_of(name: str) -> Sequence[str]:
    """Those of a built-in data set are known without a copy of it."""
    if name in DATASETS and name not in BUNDLED:
        return source_of(name).classes.names
    return locate_dataset(name, Path(), download=False).class_names


def domains_of(name: str) -> Sequence[str]:
    if name in DATASETS:
        return DATASETS[name].domains
    return locate_dataset(name, Path(), download=False, by_domain=True).domains


def source_of(name: str) -> Source:
    if name.startswith(VTAB_PREFIX):
        return vtab_source(name)
    if name.startswith(PILOT_PREFIX):
        return pilot_source(name)
    shared = DATASETS[name].module
    module = import_module(f"clbench.data.sources.{shared or name.replace('-', '_')}")
    source: Source = module.SOURCES[name] if shared else module.SOURCE
    return source


def _places(source: Source, root: Path) -> list[Path]:
    """Where to look for a copy. The default root also stands for the folder `data` in the cache."""
    places = [root]
    in_cache = cache_dir() / "data"
    if root == default_data_root() and any(in_cache.glob("[!.]*")):
        places.append(in_cache)
        _advise_moving(in_cache, root)
    return [*places, home_folder(source, spare_folder())]


@cache
def _advise_moving(in_cache: Path, root: Path) -> None:
    _log.warning("The data sets in %s would be deleted with the cache. Move them to %s.", in_cache, root)


def _not_found(source: Source, root: Path) -> str:
    message = f"{source.name} was not found in or below {root}"
    if not root.exists():
        return f"{message}, which does not exist."
    for folder in candidate_folders(source, root):
        if source.is_named_by(Path(folder.name)):
            return f"{message}. {folder} has a fitting name, but not its classes in a known layout."
    return f"{message}."
