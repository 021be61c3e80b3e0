"""`clbench.new_method`."""

import re
from pathlib import Path
from string import Template

from clbench.errors import InputError
from clbench.plugins.registry import add_ons, methods

_TEMPLATE = Path(__file__).parent / "templates" / "method.py.txt"


def new_method(name: str, folder: str | Path = ".") -> Path:
    """Write `name`.py, a small working method, and return its path. No file is ever overwritten."""
    name = name.removesuffix(".py")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", name):
        raise InputError(
            f"{name!r} cannot name a method. Start with a letter, then use letters, digits, _ and -."
        )
    if name in methods() or name in add_ons():
        raise InputError(f"There is already a method named {name!r}. Choose another name.")
    template = _TEMPLATE.read_text(encoding="utf-8")
    title = "".join(word[:1].upper() + word[1:] for word in re.split(r"[_-]+", name))
    if re.search(rf"\b{title}\b", template) or title in ("True", "False", "None"):
        title = f"My{title}"
    path = Path(folder) / f"{name}.py"
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(Template(template).substitute(title=title))
    except FileExistsError:
        raise InputError(f"{path} exists already. Choose another name, or move that file.") from None
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Work in another folder.") from None
    return path
