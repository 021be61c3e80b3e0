"""Results and predictions on disk."""

import json
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path

import numpy as np
from pydantic import ValidationError
from safetensors import safe_open

from clbench.checksums import require_sound
from clbench.errors import InputError
from clbench.files import atomic_path, of_modest_size, write_text
from clbench.results.identity import run_id
from clbench.results.integrity import damage_in
from clbench.results.migrations import migrated
from clbench.results.origin import RETRAINED, Origin
from clbench.results.schema import SCHEMA_VERSION, Result

RESULT_FILE = "result.json"
PREDICTIONS_FILE = "predictions.npz"
MODEL_FILE = "model.safetensors"
MEMORY_FILE = "memory.safetensors"
REPEAT_FOLDER = "repeat"
"""Within a run: the scores of the training that gave its model, where they differ from the first."""
SUPERSEDED_PROBES = "superseded-probes"
MISTAKES_FILE = "mistakes.json"
SOURCE_FOLDER = "source"
CHECKPOINTS_FOLDER = "checkpoints"
MAX_RESULT_BYTES = 5_000_000
PACKING_PREFIX = ".packing-"
"""Of the folder in which `submit` assembles an entry."""


class NewerFormatError(InputError):
    """A file from a later clbench, which must be neither misread nor overwritten."""


def write_result(folder: Path, result: Result) -> None:
    write_text(folder / RESULT_FILE, result.model_dump_json(indent=1) + "\n")


def write_predictions(folder: Path, labels: np.ndarray, predictions: np.ndarray) -> None:
    with atomic_path(folder / PREDICTIONS_FILE) as temporary, temporary.open("wb") as file:
        np.savez_compressed(file, labels=labels.astype(np.int32), predictions=predictions.astype(np.int32))


def is_whole(path: Path) -> bool:
    """Whether predictions or a safetensors file are there, and are as they were written."""
    try:
        status = path.stat()
    except OSError:
        return False
    return _is_whole(path, (status.st_ino, status.st_size, status.st_ctime_ns))


@cache
def _is_whole(path: Path, _stamp: tuple[int, ...]) -> bool:
    try:
        if path.suffix == ".npz":
            read_predictions(path.parent)
        else:
            require_sound(path)
            with safe_open(path, framework="np"):
                pass
    except Exception:  # Damaged files make the parsers raise nearly anything.
        return False
    return True


def read_predictions(folder: str | Path) -> tuple[np.ndarray, np.ndarray]:
    """The official labels in canonical test order, and one row of predicted labels per task."""
    with np.load(Path(folder) / PREDICTIONS_FILE, allow_pickle=False) as arrays:
        # numpy stops where a header says the array ends, which can be before zip's checksum.
        if arrays.zip.testzip():
            raise ValueError("its checksum does not match")
        return arrays["labels"], arrays["predictions"]


def read_versioned(path: Path, key: str, newest: int, advice: str) -> object:
    """A JSON file of ours, whose format has its version under `key`."""
    try:
        content = json.loads(of_modest_size(path, MAX_RESULT_BYTES).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read ({error}). {advice}") from None
    version = content.get(key) if isinstance(content, dict) else None
    if isinstance(version, int) and version > newest:
        raise NewerFormatError(f"{path} has format {version}, newer than {newest}. Upgrade clbench.")
    return content


def read_result(path: str | Path) -> Result:
    """Read a `result.json`, given the file or its folder."""
    path = Path(path) / RESULT_FILE if Path(path).is_dir() else Path(path)
    content = read_versioned(path, "schema_version", SCHEMA_VERSION, "Repeat its run, or remove it.")
    try:
        # Text that is not valid Unicode could not be written to any page.
        json.dumps(content, ensure_ascii=False).encode()
        return migrated(Result.model_validate(content))
    except UnicodeError:
        raise InputError(
            f"{path} holds text that is not valid Unicode. Repeat its run, or remove it."
        ) from None
    except ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
        raise InputError(f"{path} is not a clbench result ({cause}). Repeat its run, or remove it.") from None


def read_sound_result(path: Path) -> Result:
    """For a run's own file. An entry's are checked against their predictions instead."""
    result = read_result(path)
    if damage := damage_in(result):
        raise InputError(f"{path} is damaged or was edited: {damage}. Repeat its run, or remove it.")
    return result


def finished_run(run: str | Path) -> tuple[Path, Result]:
    """From a run's folder as a user names it, or from a file in it."""
    folder = Path(run).expanduser()
    folder = folder.parent if folder.is_file() else folder
    if not (folder / RESULT_FILE).is_file():
        within = [path.parent for path in result_files(folder)] if folder.is_dir() else []
        listed = "".join(f"\n  {path}" for path in within[:10]) + "\n  ..." * (len(within) > 10)
        advice = (
            f"Give one of the runs in it:{listed}" if within else "Give the folder that holds a result.json."
        )
        raise InputError(f"{run} is not the folder of a finished run. {advice}")
    result = read_sound_result(folder / RESULT_FILE)
    if result.status != "complete":
        raise InputError(f"The run in {folder} failed: {result.error}\nRepeat its command.")
    return folder, result


def result_files(folder: Path) -> list[Path]:
    """Below `folder`, but not among the trials of a search, an analysis's repeats or a half-packed entry."""
    aside = [folder / "tuning" / "trials", folder / "analysis" / "runs", *folder.glob(f"{PACKING_PREFIX}*")]
    paths = {path for path in folder.rglob(RESULT_FILE) if not any(map(path.is_relative_to, aside))}
    return sorted(paths - {path.parent / REPEAT_FOLDER / RESULT_FILE for path in paths})


def read_results(
    paths: Iterable[Path], read: Callable[[Path], Result] = read_sound_result
) -> tuple[dict[Path, Result], list[str]]:
    """The results on test data, and what is wrong with the files that cannot be read."""
    results, problems = {}, []
    for path in paths:
        try:
            if (result := read(path)).evaluated_on == "test":
                is_aside = result.probe_of and SUPERSEDED_PROBES in path.parts
                reason = RETRAINED if is_aside else ""
                results[path] = result.with_origin(Origin(folder=path.parent, superseded=reason))
        except InputError as error:
            problems.append(str(error))
    return results, problems


def without_duplicates(results: Mapping[Path, Result]) -> tuple[list[Result], list[str]]:
    """Of a run's copies the first to complete stands, so that repeating a run cannot change its score."""
    first: dict[str, Path] = {}
    problems = []

    def precedence(path: Path) -> tuple[bool, str]:
        result = results[path]
        return result.status != "complete", result.environment.finished_at

    for path in sorted(results, key=precedence):
        result = results[path]
        # A superseded probe measured other weights than the one that has its id now.
        kept = first.setdefault(str(path) if result.origin.superseded else run_id(result), path)
        # Each entry brings the references and the stage A that it needs.
        expected = result.status == "failed" or (
            result.is_shared and results[kept].origin.entry != result.origin.entry
        )
        if kept != path and not expected:
            problems.append(f"{path} is a duplicate: {kept} holds the same run, {result.id}. Remove one.")
    return [results[path] for path in first.values()], problems
