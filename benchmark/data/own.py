"""A user's own images: class folders, with or without a split, or a CSV of paths and labels."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from clbench.data.classes import meaning_of, some_of
from clbench.data.dataset import Dataset, Listing, SplitName
from clbench.data.folders import LeftOut
from clbench.data.own_csv import read_table
from clbench.data.own_folders import read_domains, read_folders
from clbench.data.splits import FileSplit, Split
from clbench.errors import InputError
from clbench.files import unreadable

# A set is streamed only if it exceeds both.
MAX_DECODED_IMAGES = 20_000
MAX_DECODED_FILE_BYTES = 512 << 20
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")

_log = logging.getLogger(__name__)


def own_dataset(path: Path, known: Sequence[str] = (), *, by_domain: bool = False) -> Dataset:
    """`known` are the classes of a model that goes on to learn these images. They keep their labels."""
    path = path.parent.resolve() / path.name if path.is_file() else path.resolve()
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a folder of class folders, or a CSV file.")
    if not path.is_dir() and path.suffix.lower() not in TABLE_SUFFIXES:
        raise InputError(
            f"{path} is neither a folder nor a CSV file. Unpack an archive, and save a spreadsheet as CSV."
        )
    left_out = LeftOut()
    try:
        if path.is_dir():
            return _dataset(path, (read_domains if by_domain else read_folders)(path, left_out), known)
        return _dataset(path, read_table(path, left_out, by_domain=by_domain), known)
    finally:
        # Also before an error, of which it is often the cause.
        left_out.report()


def _dataset(path: Path, listing: Listing, known: Sequence[str]) -> Dataset:
    parts = listing.files
    trained = {name for _, name in parts["train"]}
    names = [*known, *sorted(trained - set(known))]
    if len(names) < 2:
        raise InputError(
            f"{path} has only the class {some_of(names)}, and at least two are needed. "
            "Add classes, or give the folder that holds the class folders."
        )
    if "test" in parts:
        tested = {name for _, name in parts["test"]}
        if untrained := sorted(tested - set(names)):
            raise InputError(
                f"In {path}, there are test images but no training images of {some_of(untrained)}. "
                "Add some, or spell the class the same way in both."
            )
        if untested := sorted(trained - tested):
            _log.warning("In %s, there are no test images of %s.", path, some_of(untested))
    _require_one_spelling(path, names, len(known))
    labels = {name: label for label, name in enumerate(names)}
    domains = sorted(sorted({*listing.domain_of.values()}), key=_with_numbers_by_size)
    if len(domains) == 1:
        raise InputError(f"{path} has only the domain {domains[0]!r}, and at least two are needed.")
    offsets = {file: domains.index(domain) * len(names) for file, domain in listing.domain_of.items()}
    splits: dict[SplitName, Split] = {
        split: FileSplit(
            f"{path} (own, {split})",
            [(file, offsets.get(file, 0) + labels[name]) for file, name in files].copy,
        )
        for split, files in parts.items()
    }
    streamed = _is_large([file for files in parts.values() for file, _ in files])
    name, layout = (path.stem, "images listed") if path.is_file() else (path.name, "class folders")
    source = listing.split_source if "test" in parts else ""
    return Dataset(
        name,
        f"{layout} in {path}",
        names,
        splits,
        is_own=True,
        streamed=streamed,
        split_source=source,
        domains=domains,
    )


def _require_one_spelling(path: Path, names: Sequence[str], known: int) -> None:
    first: dict[str, int] = {}
    for label, name in enumerate(names):
        other = first.setdefault(meaning_of(name), label)
        if other != label and label >= known:
            whose = "the model's class" if other < known else "the class"
            raise InputError(
                f"In {path}, {name!r} is another spelling of {whose} {names[other]!r}. If they are one "
                "class, "
                "use one spelling. If they are two, give them names that differ in more than that."
            )


def _with_numbers_by_size(name: str) -> list[str | int]:
    """So that week2 comes before week10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d{1,18})", name))]


def _is_large(files: list[str]) -> bool:
    try:
        return len(files) > MAX_DECODED_IMAGES and sum(map(os.path.getsize, files)) > MAX_DECODED_FILE_BYTES
    except OSError as error:
        raise unreadable(error.filename, error) from None
