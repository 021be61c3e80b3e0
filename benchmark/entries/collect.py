"""All that a leaderboard shows: local runs, verified entries, and the shipped references."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from clbench.entries.layout import RERUNS_FILE, Metadata, read_reruns
from clbench.entries.rescore import marked, older_version, with_edits_marked
from clbench.entries.verify import Verification, entries_in, refuse_copies, strays_in, verify_entry
from clbench.protocol.registry import benchmarks
from clbench.results.identity import row_key, run_id
from clbench.results.schema import Notice, Result
from clbench.results.status import planned_at
from clbench.results.store import read_results, result_files, with_shipped, without_duplicates


@dataclass(frozen=True)
class Collection:
    results: list[Result]
    metadata: dict[str, Metadata]
    """By entry."""
    problems: list[str]
    notices: list[Notice] = field(default_factory=list)
    """The problems as the site words them."""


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
    notices = [Notice(f"Left out: {problem}") for problem in problems]
    for folder in filter(entries_in, folders):
        typos = read_reruns(folder).problems
        problems += typos
        notices += [Notice(typo.replace(str(folder / RERUNS_FILE), RERUNS_FILE)) for typo in typos]
    submitted: dict[Path, Result] = {}
    metadata: dict[str, Metadata] = {}
    verified = list(map(verify_entry, entries.values()))
    refuse_copies(verified)
    for found in verified:
        if found.name in metadata:
            found.problems.append(f"{found.folder} is a duplicate: another entry has that name. Rename one.")
        if found.passed and found.metadata:
            submitted |= found.results
            metadata[found.name] = found.metadata
        else:
            notices.append(_left_out(found))
            problems += [*found.problems, _loss(found)]
    (own, own_duplicates), (theirs, _) = map(without_duplicates, (local, submitted))
    notices += [Notice(f"Left out: {problem}") for problem in own_duplicates]
    own = with_edits_marked(
        own, {key: time for folder in of_runs for key, time in planned_at(folder).items()}
    )
    results, registered = with_shipped(theirs + _not_all_submitted(own, theirs)), benchmarks()
    results = [marked(result, older_version(result, registered)) for result in results]
    return Collection(results, metadata, problems + own_duplicates, notices)


def _runs_of(entry: Verification) -> list[str]:
    """Their folders within the entry. Those that were packed count, whether or not they can be read."""
    present = [
        path.parent.relative_to(entry.folder).as_posix() for path in entry.folder.glob("*/*/*/*/result.json")
    ]
    return sorted({*present, *(entry.manifest.runs if entry.manifest else ())})


def _loss(entry: Verification) -> str:
    count = len(_runs_of(entry))
    runs = "Its one run is" if count == 1 else f"All its {count:,} runs are"
    return f"The entry {entry.name} fails its checks. {runs} left out."


def _left_out(entry: Verification) -> Notice:
    cause = entry.problems[0].replace(str(entry.folder), entry.name)
    places = [PurePosixPath(run).parts for run in _runs_of(entry)]
    return Notice(f"{_loss(entry)} {cause}", frozenset(name for parts in places for name in parts[1:3]))


def _not_all_submitted(local: list[Result], submitted: list[Result]) -> list[Result]:
    """A local row with a seed that no entry has stays whole, beside the entry's."""
    ids = set(map(run_id, submitted))
    new = {row_key(run) for run in local if run_id(run) not in ids}
    return [run for run in local if row_key(run) in new]
