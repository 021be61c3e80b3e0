"""`clbench.verify`."""

import logging
import tempfile
from pathlib import Path

from clbench.entries.layout import RERUNS_FILE, is_entry
from clbench.entries.reruns import read_reruns
from clbench.entries.verify import Verification, entries_in, refuse_copies, strays_in, verify_entry
from clbench.errors import InputError

DEFAULT_TOLERANCE = 2.0

log = logging.getLogger(__name__)


def verify(
    path: str | Path,
    *,
    rerun: bool = False,
    tolerance: float = DEFAULT_TOLERANCE,
    data_root: str | Path | None = None,
    device: str | None = None,
    out: str | Path | None = None,
) -> list[Verification]:
    """Check an entry, or each one in a folder of entries.

    Only `rerun` executes an entry's code. It trains again, in `out` or a temporary folder, and fails any
    accuracy that is more than `tolerance` points from the one claimed.
    """
    folder = Path(path).expanduser()
    if not (folder.is_dir() and entries_in(folder)):
        raise InputError(
            f"{folder} is neither an entry nor a folder of entries. Make one with `clbench submit`."
        )
    if not tolerance >= 0:
        raise InputError(f"--tolerance is in points of accuracy, 0 or more, not {tolerance}.")
    if not rerun and (data_root or device or out or tolerance != DEFAULT_TOLERANCE):
        log.warning("--tolerance, --data-root, --device and --out are used only with --rerun.")
    # A folder among entries that lacks their files is a broken entry, not something to pass over.
    members = (
        [folder] if is_entry(folder) else [child for child in sorted(folder.glob("[!._]*")) if child.is_dir()]
    )
    found = list(map(verify_entry, members))
    if strays := strays_in(folder):
        found.append(Verification(folder, strays))
    refuse_copies(found)
    if typos := read_reruns(folder).problems:
        found.append(Verification(folder / RERUNS_FILE, typos))
    for entry in (entry for entry in found if rerun and entry.passed):
        from clbench.api.rerun import rerun_entry

        with tempfile.TemporaryDirectory() as scratch:
            rerun_entry(entry, tolerance, data_root, device, Path(out or scratch).expanduser() / entry.name)
    return found
