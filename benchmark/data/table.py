"""A CSV of image paths and labels, in whatever form a spreadsheet saved it."""

import csv
import io
import logging
import os
import re
import unicodedata
from itertools import islice, zip_longest
from pathlib import Path

from clbench.data.dataset import SplitName
from clbench.data.folders import TEST_NAMES, TRAIN_NAMES, VAL_NAMES, is_image_name
from clbench.errors import InputError, raise_together
from clbench.files import read_text

# The names that each column may have, in order of preference.
HEADERS = {
    "path": ("path", "filepath", "imagepath", "imgpath", "file", "filename", "image", "img", "paths"),
    "label": ("label", "class", "classname", "category", "target", "labels"),
    "split": ("split", "set", "subset"),
}
DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 50
MAX_REPORTED = 10

Rows = dict[int, list[str]]
"""The cells of each row, by its line number."""

_INVISIBLE = "\0\ufeff\u200b"
_SPLITS: dict[str, SplitName] = {
    **dict.fromkeys(TRAIN_NAMES, "train"),
    **dict.fromkeys(VAL_NAMES, "val"),
    **dict.fromkeys(TEST_NAMES, "test"),
}
_log = logging.getLogger(__name__)


def read_table(table: Path) -> dict[SplitName, list[tuple[str, str]]]:
    """Each split's paths and class names. Without a split column, all are under "train"."""
    header, rows = _find_table(table)
    if "split" not in header:
        _find_split_by_content(header, rows)
    parts: dict[SplitName, dict[str, str]] = {}
    spellings: dict[str, str] = {}
    problems = []
    for line, cells in rows.items():
        try:
            split, file, label = _parse(header, cells, table.parent)
            if (spelling := spellings.setdefault(_meaning(label), label)) != label:
                raise ValueError(f"the label {label!r} is also spelt {spelling!r}. Use one spelling")
            if (earlier := parts.setdefault(split, {}).setdefault(file, label)) != label:
                raise ValueError(f"this image already has the label {earlier!r}. Keep one row for it")
        except ValueError as problem:
            problems.append(f"Line {line} of {table}: {problem}.")
            if len(problems) == MAX_REPORTED:
                break
    raise_together(problems)
    if "train" not in parts:
        raise InputError(f"{table} lists no training images. Add a row for each.")
    if val := parts.pop("val", None):
        if "test" in parts:
            _log.warning("The %d validation rows of %s are left out, as it has test rows.", len(val), table)
        parts.setdefault("test", val)
    return {split: sorted(files.items()) for split, files in parts.items()}


def _find_table(table: Path) -> tuple[list[str], Rows]:
    """The delimiter is the one that reveals a header. `csv.Sniffer` is misled by titles and by commas."""
    text = read_text(table)
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            found = [(reader.line_num, [cell.strip(_INVISIBLE).strip() for cell in row]) for row in reader]
        except csv.Error:
            continue
        rows = {line: cells for line, cells in found if any(cells)}
        for index, (top, cells) in enumerate(islice(rows.items(), MAX_TITLE_ROWS)):
            if {"path", "label"} <= set(header := _header(cells)):
                return header, {line: row for line, row in rows.items() if line > top and row != cells}
            # Without a header, nothing but a path and a label can be told apart.
            if index == 0 and len(cells) == 2 and is_image_name(cells[0]):
                return ["path", "label"], rows
    raise InputError(
        f"{table} has no header with a path and a label column. Begin it with the line `path,label`, "
        "or `path,label,split`."
    )


def _header(cells: list[str]) -> list[str]:
    """What each column holds: a key of `HEADERS`, or "" for anything else."""
    names = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
    header = [""] * len(names)
    for role, known in HEADERS.items():
        if found := [names.index(name) for name in known if name in names]:
            header[found[0]] = role
    return header


def _find_split_by_content(header: list[str], rows: Rows) -> None:
    """Under any name, a column of train and test is the split. Ignoring it would train on test images."""
    for column, role in enumerate(header):
        splits = [_SPLITS.get(cells[column].lower()) for cells in rows.values() if column < len(cells)]
        if not role and "train" in splits and sum(map(bool, splits)) > len(rows) / 2:
            header[column] = "split"
            return


def _parse(header: list[str], cells: list[str], base: Path) -> tuple[SplitName, str, str]:
    row = dict(zip_longest(header, cells, fillvalue=""))
    path, label, split = row["path"], " ".join(row["label"].split()), row.get("split", "train")
    if any(cells[len(header) :]):
        raise ValueError("it has more cells than the header. Put quotes around text that holds the delimiter")
    if any(unicodedata.category(character) == "Cc" for character in label):
        raise ValueError(f"the label {label!r} holds a control character. Type it again")
    if not path or not label:
        raise ValueError(f"the {'label' if path else 'path'} is empty. Fill it in, or remove the row")
    if split.lower() not in _SPLITS:
        raise ValueError(f"the split is {split!r}. Write train or test")
    return _SPLITS[split.lower()], _existing_file(base, path), unicodedata.normalize("NFC", label)


def _meaning(label: str) -> str:
    """Equal for labels that were probably meant as one: Cat and cat, 12 and 12.0, 1200 and 1,200."""
    text = unicodedata.normalize("NFKC", label).casefold()
    if re.fullmatch(r"\d{1,3}([ ,]\d{3})+", text):
        return re.sub(r"\D", "", text)
    return re.sub(r"^(\d+)[.,]0+$", r"\1", text)


def _existing_file(base: Path, path: str) -> str:
    """Lists travel between systems, which differ in their slashes and in how they store accents."""
    forward = path.replace("\\", "/")
    for spelling in (path, forward, *(unicodedata.normalize(form, forward) for form in ("NFC", "NFD"))):
        # The second form finds names that are stored in UTF-8 where the locale is another.
        for name in (spelling, os.fsdecode(spelling.encode())):
            if os.path.isfile(file := os.path.normpath(base / name)):  # noqa: PTH113 (it never raises)
                return file
    raise ValueError(f"there is no file {path!r}. Give paths that are absolute, or relative to {base}")
