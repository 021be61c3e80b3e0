"""`clbench.verify`: checks an entry from its files. Only a rerun runs submitted code."""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from clbench.entries import layout
from clbench.entries.layout import RERUNS_FILE, Manifest, Metadata, Plugin, is_entry, read_reruns
from clbench.entries.rescore import faults_of, is_pinned, older_version, run_digest
from clbench.errors import InputError
from clbench.migrations.plugins import fingerprints_with
from clbench.plugins.inputs import VALUE, digest_of
from clbench.plugins.registry import add_ons, built_in_methods
from clbench.plugins.source import source_files, source_fingerprint
from clbench.protocol.benchmark import Benchmark
from clbench.protocol.registry import benchmarks
from clbench.results.identity import row_key, run_id
from clbench.results.ranking import label_of
from clbench.results.schema import PLUGIN_FILE, Origin, Result
from clbench.results.store import RESULT_FILE, read_result, read_results, result_files, without_duplicates

DEFAULT_TOLERANCE = 2.0


log = logging.getLogger(__name__)


@dataclass
class Verification:
    """What `verify` found in one entry. It has passed if there are no `problems`."""

    folder: Path
    problems: list[str] = field(default_factory=list)
    """Each fails the entry."""
    remarks: list[str] = field(default_factory=list)
    results: dict[Path, Result] = field(default_factory=dict)
    metadata: Metadata | None = None
    manifest: Manifest | None = None

    @property
    def name(self) -> str:
        return self.folder.resolve().name

    @property
    def passed(self) -> bool:
        return not self.problems


def entries_in(folder: Path) -> list[Path]:
    """The folder if it is an entry, or else the entries directly within it."""
    return [folder] if layout.is_entry(folder) else list(filter(layout.is_entry, sorted(folder.iterdir())))


def verify_entry(folder: Path) -> Verification:
    """Whatever is wrong with an entry fails that entry, and nothing else."""
    found = Verification(folder)
    try:
        _verify(found)
    except InputError as error:
        found.problems.append(str(error))
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"[:200]
        found.problems.append(f"{folder} cannot be checked ({cause}). Pack it again with `clbench submit`.")
    return found


def _verify(found: Verification) -> None:
    folder = found.folder
    layout.require_name(found.name)
    layout.require_modest_files(folder)
    found.metadata, found.manifest = layout.read_metadata(folder), layout.read_manifest(folder)
    listed = read_reruns(folder.resolve().parent).digests.get(found.name)
    rerun = listed == found.manifest.digest
    if listed and not rerun:
        found.remarks.append(
            f"Its line in {layout.RERUNS_FILE} has another digest, so it is not marked as rerun. "
            "The line has a typo, or the entry has changed since."
        )
    results, found.problems = read_results(sorted(folder.rglob(RESULT_FILE)), read_result)
    if sum(map(layout.predictions_in, results.values())) > (most := layout.MAX_PREDICTIONS_OF_AN_ENTRY):
        raise InputError(f"{folder} is oversized: its runs have more than {most:,} predictions. Divide it.")
    registered = benchmarks()
    for path, result in results.items():
        benchmark = _benchmark_of(result, registered)
        unpinned = not (benchmark and is_pinned(result, benchmark))
        found.results[path] = result.with_origin(
            Origin(found.name, "rerun" if rerun else "rescored", unpinned, folder=path.parent)
        )
        found.problems += [f"{path}: {fault}." for fault in faults_of(result, path.parent, benchmark)]
        if unpinned:
            found.remarks.append(
                f"The labels of {result.benchmark} are unpinned, so they were taken on trust."
            )
        if result.benchmark not in registered:
            found.remarks.append(
                f"{result.benchmark} is not a registered benchmark, so its protocol is unchecked."
            )
        if older := older_version(result, registered):
            found.remarks.append(f"{result.method} on {result.benchmark} is superseded: it ran {older}.")
    if not (found.metadata.authors and found.metadata.licence):
        found.remarks.append(f"{layout.METADATA_FILE} does not yet name both the authors and a licence.")
    found.remarks = list(dict.fromkeys(found.remarks))
    found.problems += without_duplicates(found.results)[1]
    found.problems += [f"{folder}: {fault}." for fault in _entry_faults(found, found.manifest, registered)]


def refuse_copies(entries: Sequence[Verification]) -> None:
    """Of two entries with the same run, the one that finished it first stands. Of exact copies, the one that
    still has the name it was packed under does, and then the one that was here first."""

    def precedence(entry: Verification) -> tuple[bool, int]:
        renamed = entry.manifest is not None and entry.manifest.name not in ("", entry.name)
        return renamed, (entry.folder / layout.MANIFEST_FILE).stat().st_ctime_ns

    sound = sorted((entry for entry in entries if entry.passed), key=precedence)
    runs = [(run, entry) for entry in sound for run in entry.results.values()]
    holders: dict[str, Verification] = {}
    for run, entry in sorted(runs, key=lambda held: held[0].environment.finished_at):
        holder = holders.setdefault(run_id(run), entry)
        # Each entry brings the references and the stage A that it needs.
        is_own = not run.is_shared or all(other.is_shared for other in entry.results.values())
        if holder is not entry and is_own and entry.passed and holder.passed:
            entry.problems.append(
                f"{entry.folder} is a duplicate: the entry {holder.name} already holds its run of "
                f"{run.method} on {run.benchmark}, {run.id}. Remove it, or pack only your own runs."
            )


def _benchmark_of(result: Result, registered: Mapping[str, Benchmark]) -> Benchmark | None:
    """An older version's protocol is no longer known. A newer one's is checked as today's, and so fails."""
    benchmark = registered.get(result.benchmark)
    return benchmark if benchmark and not 1 <= result.benchmark_version < benchmark.version else None


def strays_in(folder: Path) -> list[str]:
    """Results that lie among entries without being in one would escape every check."""
    entries = entries_in(folder)
    paths = (
        (path for path in result_files(folder) if set(entries).isdisjoint(path.parents)) if entries else ()
    )
    return [
        f"{path} lies among entries, and is in none. Pack it with `clbench submit`, or move it."
        for path in paths
    ]


def _entry_faults(
    found: Verification, manifest: Manifest, registered: Mapping[str, Benchmark]
) -> Iterator[str]:
    results = list(found.results.values())
    present = {path.parent.relative_to(found.folder).as_posix(): path.parent for path in found.results}
    if not manifest.runs:
        yield "it holds no results"
    for name in sorted(manifest.runs.keys() | present.keys()):
        if name not in present:
            yield f"the run {name} was packed, and is now missing or unreadable"
        elif name not in manifest.runs:
            yield f"the run {name} is not in its manifest"
        elif _digest_or_none(present[name]) != manifest.runs[name]:
            yield f"the run {name} has changed since it was packed"
    yield from missing_seeds(results, registered)
    packed = {digest_of(found.folder / name) for name in (manifest.plugin.inputs if manifest.plugin else ())}
    read = {
        (name, digest) for run in results for name, digest in run.inputs.items() if not name.startswith(VALUE)
    }
    for name in sorted(name for name, digest in read if digest not in packed):
        yield f"its plug-in read {name}, which is not packed or has changed"
    for method in sorted({run.method for run in results if run.built_in != _is_built_in(run.method)}):
        yield f"the results of {method} misstate whether it is built in"
    for method, source in sorted({(result.method, result.fingerprints.method) for result in results}):
        yield from _method_faults(method, source, found.folder, manifest)


def _digest_or_none(folder: Path) -> str | None:
    try:
        return run_digest(folder)
    except OSError:
        return None


def protocol_seeds(run: Result, registered: Mapping[str, Benchmark]) -> tuple[int, ...]:
    """None where the run's benchmark is not known, or its seeds were overridden."""
    benchmark = _benchmark_of(run, registered)
    return benchmark.seeds if benchmark and "seeds" not in run.overrides else ()


def missing_seeds(results: list[Result], registered: Mapping[str, Benchmark]) -> Iterator[str]:
    """A row holds the benchmark's first seed, or its first two, and so on: nobody picks their best."""
    rows: dict[str, list[Result]] = defaultdict(list)
    stages = {result.id for result in results}
    for result in results:
        rows[row_key(result)].append(result)
        if result.probe_of and result.probe_of not in stages:
            yield f"a probe on {result.benchmark} lacks its pretraining run, {result.probe_of}"
    for runs in rows.values():
        asked, seeds = protocol_seeds(runs[0], registered), sorted(run.seed for run in runs)
        if asked and seeds != sorted(asked[: len(seeds)]):
            yield (
                f"{label_of(runs[0])} on {runs[0].benchmark} has the seeds {', '.join(map(str, seeds))}. "
                f"A row takes {', '.join(map(str, asked))} in that order, and no other"
            )


def _is_built_in(method: str) -> bool:
    base, *extensions = method.split("+")
    return base in built_in_methods() and set(extensions) <= add_ons().keys()


def _method_faults(method: str, source: str, folder: Path, manifest: Manifest) -> Iterator[str]:
    base, record, plugin = method.partition("+")[0], manifest.conformance.get(method), manifest.plugin
    if record is None or set(record.findings.values()) != {"passed"}:
        yield f"{method} has no record of passing `clbench check`"
    if _is_built_in(method):
        return
    if plugin is None or plugin.name != base:
        yield f"{method} is neither built in nor packed"
    elif not {source, record.fingerprint if record else source} <= _packed_fingerprints(
        folder, plugin, method
    ):
        yield f"the packed source of {method} is not the one that made its results"


def _packed_fingerprints(folder: Path, plugin: Plugin, method: str) -> set[str]:
    files = {(folder / name).resolve() for name in plugin.files}
    try:
        main = folder / PLUGIN_FILE
        if sum(file.stat().st_size for file in files) > layout.MAX_BYTES[".py"]:
            return set()
        if not files or (main.exists() and not source_files(main, {"": folder}) <= files):
            return set()
        return {source_fingerprint(files), *fingerprints_with(files, plugin.built_in_digests.get(method, []))}
    except (OSError, ValueError, SyntaxError, IndexError, RecursionError):
        return set()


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
        from clbench.entries.rerun import rerun_entry

        with tempfile.TemporaryDirectory() as scratch:
            rerun_entry(entry, tolerance, data_root, device, Path(out or scratch).expanduser() / entry.name)
    return found
