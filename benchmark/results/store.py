"""Results and predictions on disk."""

import json
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from clbench.errors import InputError
from clbench.files import atomic_path, write_text
from clbench.results.schema import SCHEMA_VERSION, Result

RESULT_FILE = "result.json"
PREDICTIONS_FILE = "predictions.npz"
CHECKPOINTS_FOLDER = "checkpoints"
NOT_SEEN = -1
"""The prediction for an image whose class has not arrived yet."""


class NewerFormatError(InputError):
    """A file from a later clbench, which must be neither misread nor overwritten."""


def write_result(folder: Path, result: Result) -> None:
    write_text(folder / RESULT_FILE, result.model_dump_json(indent=1) + "\n")


def write_predictions(folder: Path, labels: np.ndarray, predictions: np.ndarray) -> None:
    with atomic_path(folder / PREDICTIONS_FILE) as temporary, temporary.open("wb") as file:
        np.savez_compressed(file, labels=labels.astype(np.int32), predictions=predictions.astype(np.int32))


def is_whole(path: Path) -> bool:
    """Whether predictions or a safetensors file are there, and not cut short."""
    if path.suffix == ".npz":
        return zipfile.is_zipfile(path)
    try:
        with safe_open(path, framework="np"):
            return True
    except (OSError, SafetensorError):
        return False


def read_predictions(folder: str | Path) -> tuple[np.ndarray, np.ndarray]:
    """The official labels in canonical test order, and one row of predicted labels per task."""
    with np.load(Path(folder) / PREDICTIONS_FILE, allow_pickle=False) as arrays:
        return arrays["labels"], arrays["predictions"]


def read_result(path: str | Path) -> Result:
    """Read a `result.json`, given the file or its folder."""
    path = Path(path) / RESULT_FILE if Path(path).is_dir() else Path(path)
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read ({error}). Repeat its run, or remove it.") from None
    version = content.get("schema_version") if isinstance(content, dict) else None
    if isinstance(version, int) and version > SCHEMA_VERSION:
        raise NewerFormatError(f"{path} has format {version}, newer than {SCHEMA_VERSION}. Upgrade clbench.")
    try:
        return Result.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
        raise InputError(f"{path} is not a clbench result ({cause}). Repeat its run, or remove it.") from None


def find_results(folders: Iterable[Path]) -> tuple[list[Result], list[str]]:
    """All results on test data below these folders, each run once, and what is wrong with other files."""
    results, problems = [], []
    for path in sorted({path for folder in folders for path in folder.rglob(RESULT_FILE)}):
        try:
            results.append(read_result(path))
        except InputError as error:
            problems.append(str(error))
    # Of a run's copies the first to complete stands, so that repeating a run cannot change its score.
    first: dict[str, Result] = {}
    for result in sorted(
        results, key=lambda result: (result.status != "complete", result.environment.finished_at)
    ):
        first.setdefault(result.id, result)
    return [result for result in first.values() if result.evaluated_on == "test"], problems
