"""A CSV of image paths and labels, in whatever form a spreadsheet saved it."""

import csv
import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path

from clbench.data.classes import meaning_of
from clbench.data.dataset import Listing, SplitName
from clbench.data.folders import SPLIT_OF, LeftOut, is_image_name
from clbench.errors import InputError, raise_together
from clbench.files import read_text

# The names that each column may have, in order of preference.
HEADERS = {
    "path": "path filepath imagepath imgpath file filename image img paths filepaths imagepaths imgpaths "
    "files filenames images fname imagename imagefile",
    "label": "label class classname category target labels classes classnames categories targets labelname",
    "split": "split set subset",
    "domain": "domain domains domainname",
    # Columns of true and false. In fastai's tables, is_valid marks the validation images.
    "is_test": "istest isvalid isval isvalidation",
    "is_train": "istrain istraining istrainingimg istrainingimage",
}
DELIMITERS = ",;\t|"
MAX_TABLE_BYTES = 150_000_000
MAX_TITLE_ROWS = 50
MAX_REPORTED = 10

Rows = dict[int, list[str]]
"""The cells of each row, by its line number."""

_INVISIBLE = "\0\ufeff\u200b"
_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def read_table(table: Path, left_out: LeftOut, *, by_domain: bool = False) -> Listing:
    """Without a split column, all rows are under "train"."""
    titles, rows = _find_table(table, left_out)
    header = _header(titles)
    if by_domain and "domain" not in header:
        raise InputError(f"{table} has no column named `domain`. Add one, with each image's domain.")
    unused_domain = None if by_domain or "domain" not in header else header.index("domain")
    if unused_domain is not None:
        header[unused_domain] = ""
    _choose_split_column(header, rows)
    splitting = [
        title
        for title, role in zip(titles, header, strict=True)
        if role not in ("", "path", "label", "domain")
    ]
    unused = "columns" if splitting else "columns; if one holds the split, write train and test in it"
    for column, role in enumerate(header):
        if not role and any(any(cells[column : column + 1]) for cells in rows.values()):
            reason = "columns of domains, which --by-domain would use" if column == unused_domain else unused
            left_out[reason].append(titles[column] or f"column {column + 1}")
    parts: dict[str, dict[str, str]] = {}
    spellings: dict[tuple[str, str], str] = {}
    domain_of: dict[str, str] = {}
    problems = []
    for line, cells in rows.items():
        try:
            split, file, names = _parse(header, cells, table.parent)
            for role, name in names.items():
                if (spelling := spellings.setdefault((role, meaning_of(name)), name)) != name:
                    raise ValueError(f"the {role} {name!r} is also spelt {spelling!r}. Use one spelling")
            label = names["label"]
            if by_domain and (earlier := domain_of.setdefault(file, names["domain"])) != names["domain"]:
                raise ValueError(f"this image already has the domain {earlier!r}. Keep one row for it")
            if file in parts.setdefault(split, {}):
                left_out["rows that repeat an earlier one"].append(f"line {line}")
            if (earlier := parts[split].setdefault(file, label)) != label:
                raise ValueError(f"this image already has the label {earlier!r}. Keep one row for it")
        except ValueError as problem:
            problems.append(f"Line {line} of {table}: {problem}.")
            if len(problems) == MAX_REPORTED:
                problems[-1] += " The lines after it were not checked."
                break
    raise_together(problems)
    if "train" not in parts:
        raise InputError(f"{table} lists no training images. Add a row for each.")
    if "test" in parts:
        left_out["validation images, as there are test images"] += parts.get("val", ())
    held_out = parts.get("test") or parts.get("val")
    if splitting and not held_out:
        raise InputError(
            f"The column {splitting[0]!r} of {table} marks every row for training, so none is left to test "
            "on. "
            "Mark some rows as test, or remove the column to have a fifth of each class held out."
        )
    files: dict[SplitName, list[tuple[str, str]]] = {"train": sorted(parts["train"].items())}
    if held_out:
        files["test"] = sorted(held_out.items())
    used = {file: domain_of[file] for found in files.values() for file, _ in found if by_domain}
    return Listing(files, f"the column {''.join(splitting)!r}", used)


def _find_table(table: Path, left_out: LeftOut) -> tuple[list[str], Rows]:
    """The delimiter is the one that reveals a header. `csv.Sniffer` is misled by titles and by commas."""
    text, broken = read_text(table, MAX_TABLE_BYTES), None
    for delimiter in DELIMITERS:
        top: Rows = {}
        try:
            for line, cells in islice(_rows(table, text, delimiter), MAX_TITLE_ROWS):
                top[line] = cells
                if {"path", "label"} <= set(_header(cells)):
                    break
        except InputError as error:
            broken = broken or error
        line, titles = max(top.items(), default=(0, []))
        if not {"path", "label"} <= set(_header(titles)):
            # Without a header, nothing but a path and a label can be told apart.
            if not (top and len(first := top[min(top)]) == 2 and is_image_name(first[0])):
                continue
            line, titles = 0, ["path", "label"]
        rows = {at: cells for at, cells in _rows(table, text, delimiter, strict=True) if cells != titles}
        # Sorting a sheet can move its header below some of its rows.
        for at in [at for at in top if at < line and not _names_a_file(table, rows[at])]:
            left_out["lines above the header"].append(" ".join(rows.pop(at)).strip()[:60])
        return titles, rows
    raise broken or InputError(
        f"{table} has no header with a path and a label column. Begin it with the line `path,label`, "
        "or `path,label,split`."
    )


def _rows(table: Path, text: str, delimiter: str, *, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """`strict` refuses text after a closing quotation mark, but for spaces. It would join the cell."""
    padding = re.compile(f'" +(?=[{delimiter}]|$)')
    lines = (padding.sub('"', found[0]) for found in re.finditer(".*\n?", text))
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict), 1
    try:
        for row in reader:
            # A cell may hold line breaks, but not the rows that follow it.
            swallowed = [rest for cell in row for rest in cell.split("\n")[1:]]
            if any(_names_a_file(table, rest.replace('"', "").split(delimiter)) for rest in swallowed):
                raise csv.Error("its cell runs on into the next rows")
            if any(cells := [cell.strip(_INVISIBLE).strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"Line {line} of {table} has a stray quotation mark ({error}). Close or remove it."
        ) from None


def _names_a_file(table: Path, cells: list[str]) -> bool:
    for cell in filter(None, map(str.strip, cells)):
        with suppress(ValueError):
            return bool(_existing_file(table.parent, cell))
    return False


def _header(cells: list[str]) -> list[str]:
    """What each column holds: a key of `HEADERS`, or "" for anything else."""
    names = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
    header = [""] * len(names)
    for role, known in HEADERS.items():
        if found := [names.index(name) for name in known.split() if name in names]:
            header[found[0]] = role
    return header


def _choose_split_column(header: list[str], rows: Rows) -> None:
    """Under any name, a column of train and test is the split. Ignoring it would train on test images."""
    for column, role in enumerate(header):
        splits = [SPLIT_OF.get(cells[column].lower()) for cells in rows.values() if column < len(cells)]
        if not (role or "split" in header) and "train" in splits and sum(map(bool, splits)) > len(rows) / 2:
            header[column] = "split"
    for spare in [role for role in ("split", "is_test", "is_train") if role in header][1:]:
        header[header.index(spare)] = ""


def _parse(header: list[str], cells: list[str], base: Path) -> tuple[str, str, dict[str, str]]:
    """The split, the file, and the label with any domain."""
    row = dict(zip_longest(header, cells, fillvalue=""))
    path, split = row["path"], row.get("split", "train")
    names: dict[str, str] = {
        role: unicodedata.normalize("NFC", " ".join(row[role].split()))
        for role in ("label", "domain")
        if role in row
    }
    if any(cells[len(header) :]):
        raise ValueError("it has more cells than the header. Put quotes around text that holds the delimiter")
    for role, name in names.items():
        if any(unicodedata.category(character) == "Cc" for character in name):
            raise ValueError(f"the {role} {name!r} holds a control character. Type it again")
    if empty := [role for role, text in {"path": path, **names}.items() if not text]:
        raise ValueError(f"the {empty[0]} is empty. Fill it in, or remove the row")
    for flag in row.keys() & {"is_test", "is_train"}:
        if (marked := _TRUTH.get(row[flag].lower())) is None:
            raise ValueError(f"the column that marks the split holds {row[flag]!r}. Write true or false")
        split = "test" if marked == (flag == "is_test") else "train"
    if split.lower() not in SPLIT_OF:
        raise ValueError(f"the split is {split!r}. Write train or test")
    return SPLIT_OF[split.lower()], _existing_file(base, path), names


def _existing_file(base: Path, path: str) -> str:
    """Lists travel between systems, which differ in their slashes and in how they store accents."""
    forward = path.replace("\\", "/")
    for spelling in (path, forward, *(unicodedata.normalize(form, forward) for form in ("NFC", "NFD"))):
        # The second form finds names that are stored in UTF-8 where the locale is another.
        for name in (spelling, os.fsdecode(spelling.encode())):
            if os.path.isfile(file := os.path.normpath(base / name)):  # noqa: PTH113 (it never raises)
                return file
    raise ValueError(f"there is no file {path!r}. Give paths that are absolute, or relative to {base}")
