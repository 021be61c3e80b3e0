"""A result as it may be published: without the paths of the machine that made it."""

import re
import shlex
from pathlib import PureWindowsPath
from typing import Any

from clbench.files import fingerprint
from clbench.results.schema import Result

_START = r"(?:/|~/|[A-Za-z]:[\\/]|\\\\)"
_IS_ABSOLUTE = re.compile(_START)
# A folder's name may hold spaces. Without any folder, as in "A /B", it is more likely prose.
_IN_TEXT = re.compile(rf"(?<![\w.~/\\:]){_START}(?:[^\s'\"/\\][^\n'\"/\\,;]*[/\\]+)+")
_PLACEHOLDERS = {"data": "DATA", "continue_from": "RUN"}


def without_paths(text: str) -> str:
    """Of each absolute path in a text, only the last name stays."""
    return _IN_TEXT.sub("", text)


def for_submission(result: Result) -> Result:
    """Its id stays valid, so a path among its settings stays too: `submit` refuses those."""
    command = result.environment.command
    if command.startswith("clbench "):
        command = shlex.join(map(_last_names, shlex.split(command)))
    return result.model_copy(
        update={
            "environment": result.environment.model_copy(update={"command": without_paths(command)}),
            "request": {key: _last_names(value) for key, value in result.request.items()},
            "inputs": {_last_names(name): digest for name, digest in result.inputs.items()},
            "notes": list(map(without_paths, result.notes)),
        }
    )


def for_pages(result: Result) -> Result:
    hidden = {key: _PLACEHOLDERS.get(key) or _last_names(value) for key, value in result.request.items()}
    # The cause of a failure on own images often names one of them.
    error = "Its folder's traceback.txt has the cause." if result.own_data else result.error
    changes = {
        "request": hidden,
        "error": result.error and without_paths(error or ""),
        "notes": list(map(without_paths, result.notes)),
        "tuning": [log.model_validate(_told_apart(log.model_dump())) for log in result.tuning],
    }
    settings = {key: _told_apart(getattr(result, key)) for key in ("config", "changed_settings", "overrides")}
    return result.model_copy(update=changes | settings)


def absolute_paths_in(value: Any) -> list[str]:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [path for item in items for path in absolute_paths_in(item)]
    return [value] if isinstance(value, str) and _IS_ABSOLUTE.match(value) else []


def _last_names(word: str) -> str:
    """Of a word of a command, which may be a list, or KEY=VALUE."""
    parts = re.split(r"([,=])", word)
    return "".join(PureWindowsPath(part).name if _IS_ABSOLUTE.match(part) else part for part in parts)


def _told_apart(value: Any) -> Any:
    """Two settings that differ only in a folder must stay two rows."""
    if isinstance(value, dict):
        return {key: _told_apart(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_told_apart, value))
    if isinstance(value, str) and _IS_ABSOLUTE.match(value):
        return f"{PureWindowsPath(value).name}#{fingerprint(value)[:4]}"
    return without_paths(value) if isinstance(value, str) else value
