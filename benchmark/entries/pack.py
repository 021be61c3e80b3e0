"""Copies results and a plug-in's source into an entry."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from clbench.entries import layout
from clbench.entries.layout import Plugin
from clbench.entries.rescore import run_digest
from clbench.errors import InputError
from clbench.plugins.loader import LoadedMethod
from clbench.plugins.registry import find_method
from clbench.results.schema import Result
from clbench.results.store import PACKING_PREFIX, PREDICTIONS_FILE
from clbench.runner.spec import folder_name

_LOCK = ".lock"


@contextmanager
def staging_folder(entries: Path) -> Iterator[Path]:
    """Beside the entries, so that a whole one can be moved there at once. It clears what kills have left."""
    entries.mkdir(parents=True, exist_ok=True)
    for other in entries.glob(f"{PACKING_PREFIX}*"):
        # An empty one is about to be locked by its maker.
        with suppress(OSError):
            if any(other.iterdir()):
                with FileLock(other / _LOCK, blocking=False):
                    pass
                shutil.rmtree(other)
    with TemporaryDirectory(dir=entries, prefix=PACKING_PREFIX) as staging, FileLock(Path(staging, _LOCK)):
        yield Path(staging)


def pack_results(results: Mapping[Path, Result], source: Path, packed: Path) -> dict[str, str]:
    runs = {}
    for path, result in results.items():
        names = (result.benchmark, result.method, f"seed{result.seed}-{result.id}")
        folder = packed.joinpath(layout.RESULTS_FOLDER, *map(folder_name, names))
        if not path.with_name(PREDICTIONS_FILE).is_file():
            raise InputError(f"{path.parent} has lost its {PREDICTIONS_FILE}. Repeat its command.")
        if folder.exists():
            raise InputError(f"{path} is a duplicate of another run in {source}. Remove one.")
        folder.mkdir(parents=True)
        shutil.copyfile(path, folder / path.name)
        shutil.copyfile(path.with_name(PREDICTIONS_FILE), folder / PREDICTIONS_FILE)
        runs[folder.relative_to(packed).as_posix()] = run_digest(folder)
    return runs


def pack_plugin(loaded: Mapping[str, LoadedMethod], specs: Mapping[str, str], packed: Path) -> Plugin | None:
    plugins = {name: method for name, method in loaded.items() if not method.built_in}
    bases = sorted({method.base_name for method in plugins.values()})
    if len(bases) > 1:
        raise InputError(
            f"An entry holds one plug-in, and these are several: {', '.join(bases)}. Choose with --method."
        )
    if not plugins:
        return None
    name, method = next(iter(plugins.items()))
    found = find_method(specs[name].removesuffix(name.removeprefix(method.base_name)))
    own = sorted(method.source.own_files)
    main = None if found.origin == "package" else Path(found.location).resolve()
    root = main.parent if main else Path(os.path.commonpath([file.parent for file in own])).parent
    places = {
        file: layout.PLUGIN_FILE
        if file == main
        else ("" if main else "source/") + file.relative_to(root).as_posix()
        for file in own
    }
    if len(set(places.values())) < len(places):
        raise InputError(
            f"The plug-in is packed as {layout.PLUGIN_FILE}, and imports a file of that name. Rename that."
        )
    for file, place in places.items():
        (packed / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, packed / place)
    digests = {key: plugin.source.built_in_digests for key, plugin in plugins.items()}
    return Plugin(
        name=bases[0], attribute=found.attribute, files=list(places.values()), built_in_digests=digests
    )
