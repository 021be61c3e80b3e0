"""All that a leaderboard shows: local runs, verified entries, and the shipped references."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from clbench.entries.layout import Metadata
from clbench.entries.superseded import marked, older_version, with_edits_marked
from clbench.entries.verify import entries_in, strays_in, verify_entry
from clbench.protocol.registry import benchmarks
from clbench.results.identity import row_key
from clbench.results.schema import Result
from clbench.results.shipped import with_shipped
from clbench.results.status import planned_at
from clbench.results.store import read_results, result_files, without_duplicates


@dataclass(frozen=True)
class Collection:
    results: list[Result]
    metadata: dict[str, Metadata]
    """By entry."""
    problems: list[str]


def collect(folders: Iterable[Path]) -> Collection:
    """An entry that fails `verify` is left out whole: what remains of it could be its best runs."""
    folders = list(folders)
    entries = {entry.resolve(): entry for folder in folders for entry in entries_in(folder)}
    of_runs = [folder for folder in folders if not entries_in(folder)]
    paths = {path.resolve(): path for folder in of_runs for path in result_files(folder)}
    local, problems = read_results(
        path for real, path in paths.items() if entries.keys().isdisjoint(real.parents)
    )
    problems += [problem for folder in folders for problem in strays_in(folder)]
    submitted: dict[Path, Result] = {}
    metadata: dict[str, Metadata] = {}
    for found in map(verify_entry, entries.values()):
        if found.name in metadata:
            found.problems.append(f"{found.folder} is a duplicate: another entry has that name. Rename one.")
        problems += found.problems
        if found.passed and found.metadata:
            submitted |= found.results
            metadata[found.name] = found.metadata
    (own, own_duplicates), (theirs, their_duplicates) = map(without_duplicates, (local, submitted))
    own = with_edits_marked(
        own, {key: time for folder in of_runs for key, time in planned_at(folder).items()}
    )
    results, registered = with_shipped(theirs + _not_all_submitted(own, theirs)), benchmarks()
    results = [marked(result, older_version(result, registered)) for result in results]
    return Collection(results, metadata, problems + own_duplicates + their_duplicates)


def _not_all_submitted(local: list[Result], submitted: list[Result]) -> list[Result]:
    """A local row with a seed that no entry has stays whole, beside the entry's."""
    ids = {run.id for run in submitted}
    new = {row_key(run) for run in local if run.id not in ids}
    return [run for run in local if row_key(run) in new]
