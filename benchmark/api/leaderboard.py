"""`clbench.build_leaderboard`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from clbench.errors import InputError, raise_together
from clbench.leaderboard.site import write_site
from clbench.results.store import find_results


@dataclass(frozen=True)
class Site:
    page: Path
    problems: list[str]
    """Results that could not be read, each with its cause. The site is built from the rest."""


def build_leaderboard(
    folders: str | Path | Sequence[str | Path] = "runs", *, out: str | Path | None = None
) -> Site:
    """Render all results below `folders` into the folder `out`, by default `site` in the first of them."""
    paths = [
        Path(folder).expanduser() for folder in ([folders] if isinstance(folders, str | Path) else folders)
    ]
    raise_together(
        f"There is no folder {path}. Give the --out of a run." for path in paths if not path.is_dir()
    )
    results, problems = find_results(paths)
    if not results and not problems:
        raise InputError(
            f"There are no results in {', '.join(map(str, paths))}. Make some with `clbench run`."
        )
    return Site(write_site(results, Path(out).expanduser() if out else paths[0] / "site"), problems)
