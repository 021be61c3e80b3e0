"""`reruns.toml`: the entries that maintainers have trained again, each as it was then."""

import re
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from clbench.entries.layout import RERUNS_FILE
from clbench.errors import InputError
from clbench.files import read_text
from clbench.toml_files import MAX_BYTES, read_toml

_ADVICE = "Replace it with the line that `clbench verify ENTRY --rerun` prints."


class Reruns(NamedTuple):
    digests: dict[str, str]
    problems: list[str]
    """A faulty line costs its own mark, and no other."""


def read_reruns(folder: Path) -> Reruns:
    path, found = folder / RERUNS_FILE, Reruns({}, [])
    if not path.exists():
        return found
    lines: list[str] = []
    try:
        lines = read_text(path, MAX_BYTES).split("\n")
        tables = read_toml(path)
    except InputError as error:
        found.problems.append(str(error))
        tables = _sound_lines(lines)
    for name, table in tables.items():
        digest = table.get("digest") if isinstance(table, dict) else None
        if not re.fullmatch(r"[0-9a-f]{64}", str(digest)):
            fault = f"gives no `digest` of 64 hexadecimal digits for {name!r}"
        elif not any(child.name == name for child in folder.iterdir()):
            fault = f"names {name!r}, and there is no such entry"
        else:
            found.digests[name] = str(digest)
            continue
        start = re.compile(rf"""\s*\[?["']?{re.escape(name)}(?![\w-])""")
        number = next((at for at, line in enumerate(lines, 1) if start.match(line)), 1)
        found.problems.append(f"Line {number} of {path} {fault}. {_ADVICE}")
    return found


def _sound_lines(lines: list[str]) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    # A record is a line with braces, or a [name] with the lines below it.
    for record in re.split(r"(?m)^(?=[ \t]*\[|.*\{)|(?<=\})$", "\n".join(line[:300] for line in lines)):
        with suppress(tomllib.TOMLDecodeError):
            tables |= tomllib.loads(record) if len(record) < 600 else {}
    return tables
