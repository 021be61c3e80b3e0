"""Finds the code of a saved model's method again: built in, installed, or the copy in the run's folder."""

import logging
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Self

from clbench.errors import InputError, raise_together
from clbench.files import read_bytes
from clbench.plugins.loader import LoadedMethod, MethodName, load_method
from clbench.plugins.registry import BUILT_IN_PACKAGE
from clbench.plugins.source import syntax_digest
from clbench.results.schema import Record
from clbench.results.store import SOURCE_FOLDER

log = logging.getLogger(__name__)


class MethodRecord(Record):
    name: str
    digests: dict[str, str]
    root: str
    main: str
    attribute: str
    module: str
    version: int | None = None
    """Of a built-in method."""

    @classmethod
    def of(cls, method: LoadedMethod) -> Self:
        code = method.code
        places = {key: getattr(code, key) for key in ("root", "main", "attribute", "module")}
        version = method.versions[method.base_name] if method.built_in else None
        return cls(name=method.name, digests=code.digests, version=version, **places)

    def load(self, run: Path, given: MethodName | None = None) -> LoadedMethod:
        """`given` is the user's own word on where the method is. Its code must be the one that trained."""
        method = load_method(given or self._locate(run))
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

    def _locate(self, run: Path) -> MethodName:
        if self.module.startswith(f"{BUILT_IN_PACKAGE}."):
            import_module(self.module)
        if isinstance(cls := getattr(sys.modules.get(self.module), self.attribute, None), type):
            return cls
        if self.module == "__main__" or (self.module and not self.main):
            raise InputError(
                f"{self.name} was given as a class, in a script or a notebook. Give it again, as in "
                f"clbench.load(RUN, method={self.name})."
            )
        if not self.main:
            base, plus, add_ons = self.name.partition("+")
            return f"{base}@{self.version}{plus}{add_ons}" if self.version else self.name
        copy, original = run / SOURCE_FOLDER, Path(self.root)
        if faults := self._faults(copy):
            if self._faults(original):
                raise_together(
                    f"{fault} Copy the run's whole folder again, or restore the file." for fault in faults
                )
            log.warning("%s The unchanged plug-in in %s is used instead.", faults[0], original)
            copy = original
        elif (original / self.main).is_file() and (faults := self._faults(original)):
            log.warning("%s The run's own copy is used, from %s.", faults[0], copy)
        add_ons = "".join(f"+{name}" for name in self.name.split("+")[1:])
        return f"{copy / self.main}{':' * bool(self.attribute)}{self.attribute}{add_ons}"

    def _faults(self, folder: Path) -> list[str]:
        def fault(path: Path, digest: str) -> str:
            if not path.is_file():
                return f"The plug-in's file {path} is missing."
            changed = syntax_digest(read_bytes(path)) != digest
            return f"The plug-in's file {path} has changed since the model was trained." * changed

        return list(filter(None, (fault(folder / name, digest) for name, digest in self.digests.items())))
