"""Running a plug-in file without letting its folder shadow installed packages."""

import linecache
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import invalidate_caches
from pathlib import Path
from types import ModuleType

from clbench.files import fingerprint

_plugin_folders: set[str] = set()
_neighbour_modules: set[str] = set()


def import_file(path: Path) -> ModuleType:
    """Compiled afresh each time: cached bytecode could miss an edit made within the same second."""
    module = ModuleType(f"clbench_plugin_{fingerprint(str(path))[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    linecache.checkcache(str(path))
    with _neighbours_importable(path.parent):
        exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return module


@contextmanager
def _neighbours_importable(folder: Path) -> Iterator[None]:
    """The folder goes last on the path, so a `datasets/` in it cannot hide the library.

    Two plug-ins may each have a `utils.py`, so the neighbours of earlier ones are set aside first.
    """
    for name in _neighbour_modules:
        sys.modules.pop(name, None)
    _neighbour_modules.clear()
    sys.path[:] = [entry for entry in sys.path if entry not in _plugin_folders]
    if str(folder) not in sys.path:
        _plugin_folders.add(str(folder))
        sys.path.append(str(folder))
    invalidate_caches()
    before = set(sys.modules)
    try:
        yield
    finally:
        for name in set(sys.modules) - before:
            top = folder / name.partition(".")[0]
            file = Path(vars(sys.modules[name]).get("__file__") or "")
            if file == top.with_suffix(".py") or top in file.parents:
                _neighbour_modules.add(name)
        sys.path.extend(sorted(_plugin_folders - set(sys.path)))
