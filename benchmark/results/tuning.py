"""Tuning logs on disk, and the results they belong to."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from clbench.errors import InputError
from clbench.files import read_text
from clbench.results.schema import SCHEMA_VERSION, Trial, TuningLog
from clbench.results.store import MAX_RESULT_BYTES

TUNING_FOLDER = "tuning"


def read_tuning_log(path: Path) -> TuningLog:
    try:
        log = TuningLog.model_validate_json(read_text(path, MAX_RESULT_BYTES))
    except ValidationError:
        raise InputError(f"{path} is not a tuning log. Give the file that `clbench tune` names.") from None
    if log.schema_version > SCHEMA_VERSION:
        raise InputError(f"{path} was written by a newer clbench. Upgrade clbench to use it.")
    return log


def logs_in(folder: Path) -> list[TuningLog]:
    logs = []
    for path in sorted(folder.glob("*.json")):
        try:
            logs.append(read_tuning_log(path))
        except InputError as error:
            logging.getLogger(__name__).warning("%s", error)
    return logs


def logs_behind(method: str, config: Mapping[str, Any], logs: Iterable[TuningLog]) -> list[TuningLog]:
    """The searches whose winning values this config uses."""
    used: list[TuningLog] = []
    for log in logs:
        if (
            log.is_about(method)
            and log.best
            and log not in used
            and all(config.get(k) == v for k, v in log.best.items())
        ):
            used.append(log)
    return used


def best_trial(trials: Iterable[Trial]) -> Trial | None:
    """The earlier wins a tie."""
    scored = [trial for trial in trials if trial.score is not None]
    return max(scored, key=lambda trial: trial.score or 0, default=None)
