"""What a user's folders mean: classes, splits and domains. Where that is in doubt, it asks."""

import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from clbench.data.classes import some_of
from clbench.data.dataset import Listing, SplitName
from clbench.data.folders import (
    HIDDEN,
    SPLIT_OF,
    TEST_NAMES,
    TRAIN_NAMES,
    VAL_NAMES,
    LeftOut,
    entries,
    is_image_name,
    is_litter,
    subfolders,
)
from clbench.errors import InputError
from clbench.files import unreadable

MAX_SPLITS = 4

Parts = tuple[str, ...]
"""A path below the root, as its folders' names and the file's."""


log = logging.getLogger(__name__)


def read_folders(root: Path, left_out: LeftOut) -> Listing:
    found = list(_walk(str(root), (), frozenset(), left_out))
    folders = [parts[:-1] for parts in found if not parts[-1]]
    images = [parts for parts in found if parts[-1]]
    level = _split_level(root, images)
    chosen = (
        {} if level is None else chosen_splits({parts[level].lower() for parts in images if len(parts) > 2})
    )
    class_level, depth = int(level == 0), 1 + (level is not None)
    used: list[tuple[SplitName, Parts]] = []
    for parts in images:
        split = "train" if level is None else len(parts) > depth and chosen.get(parts[level].lower())
        if split and len(parts) > depth:
            used.append((split, parts))
        else:
            where = "class folder" if level is None else f"class folder of {' or '.join(chosen)}"
            left_out[f"images that are in no {where}"].append("/".join(parts))
    if not used:
        raise InputError(
            f"{root} has no class folders with images. Put the images of each class in a sub-folder of "
            "their own, or give a CSV file of paths and labels."
        )
    filled = {parts[: class_level + 1] for _, parts in used}
    places = {parts[:-1] for parts in filled}
    if empty := ["/".join(parts) for parts in folders if parts[:-1] in places and parts not in filled]:
        raise InputError(f"Empty class in {root}: {some_of(empty)}. Add images, or remove the folder.")
    _question(root, {(parts[class_level], parts[depth:-1]) for _, parts in used})
    listing = Listing({}, "the folders " + " and ".join(chosen) + " within each class" * (level == 1))
    for split, parts in used:
        name = folder_text(parts[class_level])
        listing.files.setdefault(split, []).append((os.sep.join((str(root), *parts)), name))  # noqa: PTH118
    return listing


def folder_text(name: str) -> str:
    """macOS decomposes accents, which would change the order of classes from one machine to another."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def images_below(root: Path, left_out: LeftOut) -> list[str]:
    return [str(root.joinpath(*parts)) for parts in _walk(str(root), (), frozenset(), left_out) if parts[-1]]


def _walk(folder: str, parts: Parts, ancestors: frozenset[str], left_out: LeftOut) -> Iterator[Parts]:
    """All images, and all folders with an empty name appended. Links are followed, but not in circles."""
    if (real := os.path.realpath(folder)) in ancestors:
        return left_out["links that lead in a circle"].append("/".join(parts))
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise unreadable(folder, error) from None
    for entry in entries:
        path = (*parts, entry.name)
        if is_litter(entry.name) or entry.name.lower() in ("thumbs.db", "desktop.ini"):
            left_out[HIDDEN].append("/".join(path))
        elif entry.is_symlink() and not Path(entry).exists() and not is_image_name(entry.name):
            left_out["links that lead nowhere"].append("/".join(path))
        elif entry.is_dir():
            yield (*path, "")
            yield from _walk(entry.path, path, ancestors | {real}, left_out)
        elif is_image_name(entry.name):
            yield path
        else:
            suffix = Path(entry.name).suffix.lower() or "no suffix"
            left_out[f"files with {suffix}, which clbench does not read as images"].append("/".join(path))


def _split_level(root: Path, images: list[Parts]) -> int | None:
    """Whether the outer folders are splits (0), the folders within them (1), or neither."""
    outer = {parts[0].lower() for parts in images if len(parts) > 1}
    pairs = {(parts[0].lower(), parts[1].lower()) for parts in images if len(parts) > 2}
    splits = {(name, SPLIT_OF[inner]) for name, inner in pairs if inner in SPLIT_OF}
    if not outer <= SPLIT_OF.keys() and {name for name, split in splits if split == "train"} == outer:
        return 1 if any(split != "train" for _, split in splits) else None
    within_train = sorted(inner for name, inner in pairs if name in TRAIN_NAMES)
    if outer.isdisjoint(TRAIN_NAMES):
        return None
    if outer <= SPLIT_OF.keys() or (within_train and not outer.isdisjoint(TEST_NAMES + VAL_NAMES)):
        return 0
    # Beside `car` and `plane`, `train` is a class.
    if len(within_train) > 1:
        raise InputError(
            f"In {root}, is train a split with the classes {some_of(within_train)}, or a class beside "
            f"{some_of(sorted(outer - set(TRAIN_NAMES)))}? If a split, give --data that folder itself, or "
            "put two splits side by side and name them train and test. If a class, give it another name."
        )
    return None


def chosen_splits(names: set[str]) -> dict[str, SplitName]:
    candidates: dict[SplitName, tuple[str, ...]] = {"train": TRAIN_NAMES, "test": TEST_NAMES + VAL_NAMES}
    first = {split: next(filter(names.__contains__, known), "") for split, known in candidates.items()}
    return {name: split for split, name in first.items() if name} if first["train"] else {}


def _question(root: Path, places: set[tuple[str, Parts]]) -> None:
    """`places` are the classes, each with the sub-folders that hold its images."""
    classes = sorted({name for name, _ in places})
    held_out = TEST_NAMES + VAL_NAMES
    if inside := sorted(
        "/".join((name, *at)) for name, at in places if set(map(str.lower, at)) & {*held_out}
    ):
        raise InputError(
            f"In {root}, the images of {some_of(inside)} look like test images, and would be mixed with the "
            "others. Give every class a train and a test folder, or rename those folders."
        )
    inner = Counter(folder for _, folder in {(name, at[0]) for name, at in places if at})
    shared = sorted(folder for folder, count in inner.items() if count + (folder in classes) > 1)
    hinted = any(hint in name.lower() for name in classes for hint in ("train", "test", "val"))
    named = [name for name in classes if name.lower() in SPLIT_OF]
    if len(shared) > 1 and (named or (hinted and len(classes) <= MAX_SPLITS)):
        raise InputError(
            f"In {root}, the folders {some_of(classes)} hold {some_of(shared)}. If they are splits, name "
            "them train and test, each with one folder for each class. If they are classes, use a CSV."
        )
    if inner:
        log.warning(
            "Sub-folders count as part of their class, not as classes: %s.%s",
            some_of(sorted(inner)),
            " If the outer folders are domains, add --by-domain." * (len(shared) > 1),
        )
    if named:
        log.warning("%s is taken for a class, not a split.", some_of(named))


def read_domains(root: Path, left_out: LeftOut) -> Listing:
    outer = subfolders(root)
    splits = chosen_splits({folder.name.lower() for folder in outer})
    if not splits and any(folder.name.lower() in SPLIT_OF for folder in outer):
        raise InputError(f"{root} has a folder for test images, but none named train. Add or rename it.")
    places: list[tuple[SplitName | None, Path]] = [(None, folder) for folder in outer if not splits]
    for folder in outer if splits else ():
        if folder.name.lower() in splits:
            places += [(splits[folder.name.lower()], inner) for inner in subfolders(folder)]
        else:
            left_out[f"folders beside {' and '.join(splits)}"].append(folder.name)
    for folder in {root, *(place.parent for _, place in places)}:
        left_out["files that are in no domain"] += [
            entry.name for entry in entries(folder) if not entry.is_dir()
        ]
    if flat := [place.name for _, place in places if not subfolders(place)] or [root.name] * (not places):
        raise InputError(
            f"In {root}, there are no class folders in {some_of(flat)}. "
            "Domains need the layout DOMAIN/CLASS/IMAGE."
        )
    files: dict[SplitName, list[tuple[str, str]]] = {}
    domain_of: dict[str, str] = {}
    tested: set[Path] = set()
    source = f"the folders {' and '.join(splits)}" if splits else ""
    for split, place in places:
        listing = read_folders(place, left_out)
        if split and "test" in listing.files:
            raise InputError(f"{place} lies in a split, and has splits of its own. Keep one of the two.")
        for own_split, found in listing.files.items():
            files.setdefault(split or own_split, []).extend(found)
            domain_of |= {file: folder_text(place.name) for file, _ in found}
        if "test" in listing.files:
            source, tested = listing.split_source, tested | {place}
    if tested and (whole := [place.name for _, place in places if place not in tested]):
        raise InputError(
            f"In {root}, {some_of(whole)} has no train and test folders, as the other domains do. "
            "Give them to every domain, or to none."
        )
    return Listing(files, source, domain_of)
