"""A user's folders of domains: DOMAIN/CLASS/, DOMAIN/SPLIT/CLASS/ or SPLIT/DOMAIN/CLASS/."""

from pathlib import Path

from clbench.data.classes import some_of
from clbench.data.dataset import Listing, SplitName
from clbench.data.folders import SPLIT_OF, entries, subfolders
from clbench.data.left_out import LeftOut
from clbench.data.own_folders import chosen_splits, folder_text, read_folders
from clbench.errors import InputError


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
