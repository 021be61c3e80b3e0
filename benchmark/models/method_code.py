"""Finds the code of a saved model's method again: built in, installed, or the copy in the run's folder."""

import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import Self

from platformdirs import user_data_path

from clbench.errors import InputError, raise_together
from clbench.files import fingerprint, read_bytes, write_text
from clbench.plugins.loader import LoadedMethod, MethodName, load_method
from clbench.plugins.registry import BUILT_IN_PACKAGE, methods
from clbench.plugins.source import syntax_digest
from clbench.results.schema import Record
from clbench.results.store import SOURCE_FOLDER


class MethodRecord(Record):
    name: str
    digests: dict[str, str]
    main: str
    attribute: str
    module: str
    version: int | None = None
    """Of a built-in method."""

    @classmethod
    def of(cls, method: LoadedMethod) -> Self:
        code = method.code
        places = {key: getattr(code, key) for key in ("main", "attribute", "module")}
        version = method.versions[method.base_name] if method.built_in else None
        return cls(name=method.name, digests=code.digests, version=version, **places)

    def load(self, run: Path, given: MethodName | None = None, *, trust_code: bool = False) -> LoadedMethod:
        """`given` is the user's own word on where the method is. Its code must be the one that trained."""
        method = load_method(given or self._locate(run, trust_code))
        found, add_ons = method.code.digests, self.name.split("+")[1:]
        if method.name.split("+")[1:] != add_ons or (
            not (found and self.digests) and method.name != self.name
        ):
            raise InputError(f"The model in {run} is {self.name}, not {method.name}. Leave the method out.")
        if self.digests and sorted(found.values()) != sorted(self.digests.values()):
            changed = [name for name, digest in found.items() if digest not in self.digests.values()]
            names = ", ".join(str(Path(method.code.root, name)) for name in changed or found)
            raise InputError(
                f"{names} is not the code that trained the model in {run}. Undo the change; "
                f"{run / SOURCE_FOLDER} has a copy from then."
            )
        return replace(method, name=self.name)

    def _locate(self, run: Path, trust_code: bool) -> MethodName:
        if self.module.startswith(f"{BUILT_IN_PACKAGE}."):
            import_module(self.module)
        if isinstance(cls := getattr(sys.modules.get(self.module), self.attribute, None), type):
            return cls
        if self.module == "__main__" or (self.module and not self.main):
            raise InputError(
                f"{self.name} was given as a class, in a script or a notebook. Give it again, as in "
                f"clbench.load(RUN, method={self.name})."
            )
        base, *add_ons = self.name.split("+")
        if not all(map(str.isidentifier, add_ons)):
            raise InputError(f"The model in {run} names an add-on that cannot exist. Copy it again.")
        suffix = "".join(f"+{name}" for name in add_ons)
        if not self.main:
            # Any other name could be the path of a file beside the model.
            if base not in methods() or methods()[base].origin not in ("built-in", "package"):
                raise InputError(f"The model in {run} needs the method {base}. Install its package.")
            return self.name
        copy = run / SOURCE_FOLDER
        raise_together(self._faults(copy))
        if not (trust_code or _is_trusted(copy, self.main)):
            raise InputError(
                f"Loading this model runs the code in {copy}, which you have not trained with on this "
                "machine. Read it, and add --trust-code (in Python, trust_code=True) if you trust it."
            )
        return ":".join(filter(None, [str(copy / self.main), self.attribute])) + suffix

    def _faults(self, folder: Path) -> list[str]:
        faults = []
        for name, digest in self.digests.items():
            if not (folder / name).is_file():
                faults.append(f"The plug-in's file {folder / name} is missing.")
            elif syntax_digest(read_bytes(folder / name)) != digest:
                faults.append(f"The plug-in's file {folder / name} has changed since the model was trained.")
        return [f"{fault} Copy the run's whole folder again, or restore the file." for fault in faults]


def trust(files: Mapping[str, bytes]) -> None:
    """For code that this user has just run. Without a writable home, loading will ask."""
    with suppress(OSError):
        write_text(_mark_of(files), "", durable=False)


def _is_trusted(folder: Path, main: str) -> bool:
    # Python would run the bytecode in place of the source that was compared.
    for cached in list(folder.rglob("__pycache__")):
        shutil.rmtree(cached, ignore_errors=True)
    paths = list(folder.rglob("*"))
    files = {path.relative_to(folder).as_posix(): read_bytes(path) for path in paths if path.is_file()}
    return main in files and not any(path.is_symlink() for path in paths) and _mark_of(files).exists()


def _mark_of(files: Mapping[str, bytes]) -> Path:
    digests = {name: sha256(content).hexdigest() for name, content in files.items()}
    return user_data_path("clbench") / "trusted" / fingerprint(digests)
