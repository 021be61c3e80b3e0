"""Reads the TOML files that users write."""

import re
import tomllib
from itertools import accumulate
from pathlib import Path
from typing import Any

from clbench.errors import InputError
from clbench.files import read_text

MAX_BYTES = 250_000
MAX_WORD = 100
MAX_DEPTH = 10

_TEXT_OR_COMMENT = re.compile(
    r'''"""(?:\\.|[^\\])*?(?:"{3,5}|\Z)|\'\'\'.*?(?:'{3,5}|\Z)|"(?:\\.|[^"\\\n])*"?|'[^'\n]*'?|#[^\n]*''',
    re.DOTALL,
)
# The first pattern that the faulty line matches gives the advice.
_ADVICE = {
    r"[\u2018\u2019\u201c\u201d\u201e\u00ab]": "Use straight quotes.",
    r"[\u00a0\u200b\u3000\ufeff]": "It holds a special space. Type its spaces again.",
    r'"[^"]*\\': "Put a Windows path in single quotes, as in 'C:\\photos'.",
    r"[=,\[]\s*(True|False|TRUE|FALSE)\b": "Write true and false in lower case.",
    r"=\s*(None|null)\b": "TOML has no empty value. Remove the line.",
    r"^\s*[\w.-]+\s*:": "Write KEY = VALUE, with an equals sign.",
    r"=\s*\(": "Put a list in square brackets.",
    r"=\s*-?\d+,\s*\d": "Write decimals with a point, and put a list in square brackets.",
    r"[=,\[]\s*-?\.\d": "Write a 0 before the decimal point.",
    r"^[^\"']*=\s*\[?\s*(?!true|false)[^\W\d]": "Put text in quotes.",
    "": "Mend that line.",
}


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_BYTES)
    _require_modest_syntax(text, path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        place, lines = re.search(r"at line (\d+)", str(error)), text.rstrip().split("\n")
        line = lines[min(int(place[1]), len(lines)) - 1 if place else -1].strip(" \t")[:200]
        advice = next(advice for pattern, advice in _ADVICE.items() if re.search(pattern, line))
        if re.search("overwrite|twice", str(error)):
            advice = "It is given twice. Keep one."
        raise InputError(f"{path} is not valid TOML: {error}, in {line!r}. {advice}") from None


def _require_modest_syntax(text: str, path: Path) -> None:
    """tomllib's memory grows with the square of a dotted key, and Python cannot print a huge number."""
    bare = _TEXT_OR_COMMENT.sub("x", text)
    for word in re.findall(r"[^\n=,\[\]{}]+", bare):
        if word.count(".") > MAX_DEPTH or any(len(part) > MAX_WORD for part in word.split()):
            raise InputError(
                f"{path} has a key or number that is too long: {word.strip()[:30]!r}... "
                f"Keep it to {MAX_WORD} characters and {MAX_DEPTH} dots, and put text in quotes."
            )
    depths = accumulate(1 if mark in "[{" else -1 for mark in re.findall(r"[\[\]{}]", bare))
    if max(depths, default=0) > MAX_DEPTH:
        raise InputError(f"{path} nests its values too deeply. Flatten them.")
