"""The maintainers' scratch runs. Wherever they apply, they are the denominator for everyone."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from clbench.results.identity import reference_key, run_id
from clbench.results.origin import Origin
from clbench.results.schema import Result
from clbench.results.store import read_result

FOLDER = Path(__file__).parent / "references"


@cache
def shipped_references() -> tuple[Result, ...]:
    origin = Origin(trust="rescored", shipped=True)
    return tuple(read_result(path).with_origin(origin) for path in sorted(FOLDER.glob("*.json")))


def with_shipped(results: Sequence[Result]) -> list[Result]:
    """The results and the references that apply to any of them. A shipped run replaces its local copy."""
    keys = set(map(reference_key, results))
    shipped = {run_id(run): run for run in shipped_references() if reference_key(run) in keys}
    return [*shipped.values(), *(run for run in results if run_id(run) not in shipped)]
