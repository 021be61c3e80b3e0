"""The files of an entry. docs/submitting.md describes them."""

import json
import re
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, Field, StringConstraints, ValidationError

from clbench.errors import InputError
from clbench.files import fingerprint
from clbench.protocol.settings import Settings, describe_invalid
from clbench.results import origin
from clbench.results.schema import Record
from clbench.results.store import read_versioned
from clbench.toml_files import read_toml

FORMAT_VERSION = 1
METADATA_FILE, MANIFEST_FILE, PLUGIN_FILE = "submission.toml", "manifest.json", origin.PLUGIN_FILE
RESULTS_FOLDER = "results"
RERUNS_FILE = "reruns.toml"
_OF_THE_CARD = ("title", "year", "stores", "published", "agreement")

Model = TypeVar("Model", bound=BaseModel)


def _web_address(text: str) -> str:
    if text and not re.fullmatch(r"https?://[^\s<>\"]+", text):
        raise ValueError("give an address that starts with https://, or leave it empty")
    return text


def _inside(text: str) -> str:
    path = PurePosixPath(text)
    if path.is_absolute() or ".." in path.parts or re.search(r"[\\:\0]", text):
        raise ValueError("a path must stay within the entry")
    return text


Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
Address = Annotated[
    str, StringConstraints(strip_whitespace=True, max_length=500), AfterValidator(_web_address)
]
Inside = Annotated[str, AfterValidator(_inside)]


class Metadata(Settings):
    authors: tuple[Text, ...] = Field(default=(), max_length=100)
    licence: str = Field(default="", max_length=200)
    description: str = Field(default="", max_length=2000)
    paper: Address = ""
    code: Address = ""
    title: str = Field(default="", max_length=200)
    """This and the rest fill the card of a plug-in, together with `description`, `paper` and `code`."""
    year: int | None = Field(default=None, ge=1950, le=2200)
    stores: str = Field(default="", max_length=500)
    published: str = Field(default="", max_length=1000)
    agreement: str = Field(default="", max_length=1000)

    def as_toml(self) -> str:
        # JSON's strings and lists are TOML's too, but for the delete character.
        given = {key: value for key, value in self.model_dump().items() if value or key not in _OF_THE_CARD}
        lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in given.items())
        return "".join(lines).replace("\x7f", "\\u007f")


class Conformance(Record):
    """What `clbench check` found when the entry was packed."""

    fingerprint: str
    findings: dict[str, Literal["passed", "failed", "skipped"]]


class Plugin(Record):
    name: str
    """As the results have it, without add-ons."""
    attribute: str = ""
    files: list[Inside]
    inputs: list[Inside] = Field(default_factory=list)
    """The other files that it reads."""
    built_in_digests: dict[str, list[str]]
    """For each method that uses it, the built-in files' part of its fingerprint."""


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    runs: dict[Inside, str]
    """Each run's folder, and the digest of its result and predictions."""
    conformance: dict[str, Conformance]
    plugin: Plugin | None = None
    name: str = ""
    """What the entry was packed as. It tells the original from a copy."""

    @property
    def digest(self) -> str:
        return fingerprint(self.runs)


def require_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name):
        raise InputError(
            f"{name!r} cannot name an entry. Use up to 64 letters, digits, _ and -, and no path."
        )


def is_entry(folder: Path) -> bool:
    """Other projects have a manifest.json too, so that alone says nothing."""
    packed = (folder / MANIFEST_FILE).exists() and (folder / RESULTS_FOLDER).exists()
    return packed or (folder / METADATA_FILE).exists()


def read_metadata(entry: Path) -> Metadata:
    return _validated(Metadata, read_toml(entry / METADATA_FILE), entry / METADATA_FILE)


def read_manifest(entry: Path) -> Manifest:
    path, advice = entry / MANIFEST_FILE, "Pack the entry again with `clbench submit`."
    return _validated(Manifest, read_versioned(path, "format_version", FORMAT_VERSION, advice), path)


def _validated(model: type[Model], content: object, path: Path) -> Model:
    try:
        return model.model_validate(content)
    except ValidationError as error:
        raise InputError(f"{path}: {describe_invalid(error, 'key', model.model_fields)}") from None
