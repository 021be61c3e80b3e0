"""Copies results and a plug-in's source into an entry."""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from clbench.entries import layout
from clbench.entries.layout import Plugin
from clbench.entries.rescore import run_digest
from clbench.errors import InputError
from clbench.plugins.inputs import VALUE, path_of
from clbench.plugins.loader import LoadedMethod
from clbench.plugins.registry import find_method
from clbench.results.privacy import absolute_paths_in, for_submission
from clbench.results.ranking import label_of
from clbench.results.schema import Result
from clbench.results.store import PACKING_PREFIX, PREDICTIONS_FILE, write_result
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
        logs = [log.model_dump() for log in result.tuning]
        if private := absolute_paths_in([result.config, result.overrides, logs]):
            raise InputError(
                f"{label_of(result)} on {result.benchmark} has the path {private[0]} among its settings, "
                "which "
                "would be published. Run it with a relative path, or leave it out with --method."
            )
        write_result(folder, for_submission(result))
        shutil.copyfile(path.with_name(PREDICTIONS_FILE), folder / PREDICTIONS_FILE)
        runs[folder.relative_to(packed).as_posix()] = run_digest(folder)
    return runs


def pack_plugin(
    loaded: Mapping[str, LoadedMethod], specs: Mapping[str, str], results: Iterable[Result], packed: Path
) -> Plugin | None:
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
    inputs = {
        path_of(name, method.root) for run in results for name in run.inputs if not name.startswith(VALUE)
    }
    if outside := sorted(file for file in inputs if not file.is_relative_to(root)):
        raise InputError(
            f"{name} reads {outside[0]}, which an entry cannot hold. Put that file beside the plug-in, and "
            "run again."
        )
    read = {file: file.relative_to(root).as_posix() for file in sorted(inputs)}
    if taken := set(read.values()) & {layout.METADATA_FILE, layout.MANIFEST_FILE}:
        raise InputError(f"{name} reads {taken.pop()}, and an entry has a file of that name. Rename it.")
    for file, place in (places | read).items():
        (packed / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, packed / place)
    digests = {key: plugin.source.built_in_digests for key, plugin in plugins.items()}
    return Plugin(
        name=bases[0],
        attribute=found.attribute,
        files=list(places.values()),
        inputs=list(read.values()),
        built_in_digests=digests,
    )
