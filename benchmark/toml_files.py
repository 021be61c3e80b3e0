"""Reads the TOML files that users write."""

import tomllib
from pathlib import Path
from typing import Any

from clbench.errors import InputError
from clbench.files import read_text


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except RecursionError:
        raise InputError(f"{path} nests its values too deeply. Flatten them.") from None
    except tomllib.TOMLDecodeError as error:
        advice = "Use plain spaces and straight quotes; for a Windows path single ones, as in 'C:\\photos'."
        raise InputError(f"{path} is not valid TOML: {error}. {advice}") from None
