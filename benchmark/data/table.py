"""A CSV of image paths and labels, in whatever form a spreadsheet saved it."""

import codecs
import csv
import io
import logging
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from clbench.data.dataset import SplitName
from clbench.data.folders import TEST_NAMES, TRAIN_NAMES, VAL_NAMES, is_image_name
from clbench.data.splits import unreadable
from clbench.errors import InputError, raise_together

# Each in order of preference.
PATH_HEADERS = ("path", "filepath", "imagepath", "imgpath", "file", "filename", "image", "img", "paths")
LABEL_HEADERS = ("label", "class", "classname", "category", "target", "labels")
SPLIT_HEADERS = ("split", "set", "subset")
DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 50
MAX_REPORTED = 10

_SPLITS: dict[str, SplitName] = {
    **dict.fromkeys(TRAIN_NAMES, "train"),
    **dict.fromkeys(VAL_NAMES, "val"),
    **dict.fromkeys(TEST_NAMES, "test"),
}
_log = logging.getLogger(__name__)


class _Columns(NamedTuple):
    path: int
    label: int
    split: int | None
    width: int


class _Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_table(table: Path) -> dict[SplitName, list[tuple[str, str]]]:
    """Each split's paths and class names. Without a split column, all are under "train"."""
    columns, rows = _find_table(table, _read_text(table))
    if columns.split is None:
        columns = columns._replace(split=_split_column_by_content(columns, rows))
    parts: dict[SplitName, dict[str, str]] = {}
    spellings: dict[str, str] = {}
    problems = []
    for row in rows:
        try:
            split, file, label = _parse(row, columns, table.parent)
            if (spelling := spellings.setdefault(_meaning(label), label)) != label:
                raise ValueError(f"the label {label!r} is also spelt {spelling!r}. Use one spelling")
            if (earlier := parts.setdefault(split, {}).setdefault(file, label)) != label:
                raise ValueError(f"this image already has the label {earlier!r}. Keep one row for it")
        except ValueError as problem:
            problems.append(f"Line {row.line} of {table}: {problem}.")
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


def _read_text(table: Path) -> str:
    try:
        content = table.read_bytes()
    except OSError as error:
        raise unreadable(table, error) from None
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def _rows(text: str, delimiter: str) -> Iterator[_Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        if any(stripped := [cell.strip("\0\ufeff\u200b").strip() for cell in cells]):
            yield _Row(reader.line_num, stripped)


def _find_table(table: Path, text: str) -> tuple[_Columns, list[_Row]]:
    """The delimiter is the one that reveals a header, which titles and quoted text cannot mislead."""
    for delimiter in DELIMITERS:
        try:
            rows = list(_rows(text, delimiter))
        except csv.Error:
            continue
        for index, row in enumerate(rows[:MAX_TITLE_ROWS]):
            if columns := _header(row):
                return columns, [other for other in rows[index + 1 :] if other.cells != row.cells]
            # Without a header, nothing but a path and a label can be told apart.
            if index == 0 and len(row.cells) == 2 and is_image_name(row.cells[0]):
                return _Columns(0, 1, None, 2), rows
    raise InputError(
        f"{table} has no header with a path and a label column. Begin it with the line `path,label`, "
        "or `path,label,split`."
    )


def _header(row: _Row) -> _Columns | None:
    names = [re.sub(r"[\W_]", "", cell.lower()) for cell in row.cells]

    def column(headers: Sequence[str]) -> int | None:
        return next((names.index(header) for header in headers if header in names), None)

    path, label = column(PATH_HEADERS), column(LABEL_HEADERS)
    return None if path is None or label is None else _Columns(path, label, column(SPLIT_HEADERS), len(names))


def _split_column_by_content(columns: _Columns, rows: list[_Row]) -> int | None:
    """Under any header, a column of train and test is the split. Ignoring it would train on test images."""
    for column in sorted(set(range(columns.width)) - {columns.path, columns.label}):
        splits = [_SPLITS.get(row.cell(column).lower()) for row in rows]
        if "train" in splits and splits.count(None) < len(splits) / 2:
            return column
    return None


def _parse(row: _Row, columns: _Columns, base: Path) -> tuple[SplitName, str, str]:
    path, label = row.cell(columns.path), " ".join(row.cell(columns.label).split())
    if any(row.cells[columns.width :]):
        raise ValueError("it has more cells than the header. Put quotes around text that holds the delimiter")
    if any(unicodedata.category(character) == "Cc" for character in label):
        raise ValueError(f"the label {label!r} holds a control character. Type it again")
    if not path or not label:
        raise ValueError(f"the {'label' if path else 'path'} is empty. Fill it in, or remove the row")
    split = "train" if columns.split is None else row.cell(columns.split)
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
