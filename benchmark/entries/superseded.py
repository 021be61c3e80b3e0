"""Marks the results that today's clbench, or the user's later work, has overtaken."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from clbench.plugins.registry import built_in_versions
from clbench.protocol.benchmark import Benchmark
from clbench.results import identity
from clbench.results.schema import Result, RunIdentity


def older_version(run: RunIdentity, registered: Mapping[str, Benchmark]) -> str:
    """What has a newer version than the one that ran; empty if nothing has."""
    current, benchmark = built_in_versions(), registered.get(run.benchmark)
    ran = dict.fromkeys(run.method.split("+"), 1) | run.versions
    versions = [(name, version, current.get(name, 1)) for name, version in ran.items()]
    versions += [(run.benchmark, run.benchmark_version, benchmark.version if benchmark else 1)]
    versions += [("the harness", run.engine_version, identity.ENGINE_VERSION)]
    return next((f"version {then} of {name}" for name, then, now in versions if then < now), "")


def with_edits_marked(local: Sequence[Result], planned_at: Mapping[str, str]) -> list[Result]:
    """The run that a command asked for last shows how a plug-in, a benchmark and its images are now."""
    in_order = sorted(local, key=lambda run: planned_at.get(run.id, run.environment.finished_at))
    protocols = {identity.question_key(run): run.fingerprints for run in in_order}
    sources = {(identity.reference_key(run), run.method): run.fingerprints.method for run in in_order}

    def edit(run: Result) -> str:
        now, then = protocols[identity.question_key(run)], run.fingerprints
        unchanged = {
            "its images have changed": then.data == now.data,
            "its benchmark was edited": then.benchmark == now.benchmark,
            "its source was edited": then.method == sources[identity.reference_key(run), run.method],
        }
        return next((reason for reason, same in unchanged.items() if not same), "")

    return [marked(run, edit(run)) for run in local]


def marked(run: Result, reason: str) -> Result:
    return run.with_origin(replace(run.origin, superseded=reason)) if reason else run
