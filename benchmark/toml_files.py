"""Reads the TOML files that users write."""

import re
import tomllib
from pathlib import Path
from typing import Any

from clbench.errors import InputError


def read_toml(path: Path) -> dict[str, Any]:
    try:
        raw = path.read_bytes()
        # Windows editors save with a byte-order mark, or as UTF-16.
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        return tomllib.loads("\n".join(re.split(r"\r\n?|\n", text)))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except RecursionError:
        raise InputError(f"{path} nests its values too deeply. Flatten them.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        advice = "Use plain spaces and straight quotes; for a Windows path single ones, as in 'C:\\photos'."
        raise InputError(f"{path} is not valid TOML: {error}. {advice}") from None
