"""All that a leaderboard shows: local runs, verified entries, and the shipped references."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from clbench.entries.layout import Metadata
from clbench.entries.verify import entries_in, verify_entry
from clbench.results.schema import Result
from clbench.results.shipped import with_shipped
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
    local = {path.resolve(): path for folder in folders for path in result_files(folder)}
    results, problems = read_results(
        path for real, path in local.items() if entries.keys().isdisjoint(real.parents)
    )
    metadata: dict[str, Metadata] = {}
    for found in map(verify_entry, entries.values()):
        if found.name in metadata:
            found.problems.append(f"{found.folder} is a duplicate: another entry has that name. Rename one.")
        problems += found.problems
        if found.passed and found.metadata:
            results |= found.results
            metadata[found.name] = found.metadata
    distinct, duplicates = without_duplicates(results)
    return Collection(with_shipped(distinct), metadata, problems + duplicates)
