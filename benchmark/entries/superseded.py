"""Marks the results that today's clbench, or the user's later work, has overtaken."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath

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
    if run.is_reference and benchmark:
        versions += [("the reference", run.reference_version, benchmark.scratch_version)]
    versions += [("the harness", run.engine_version, identity.ENGINE_VERSION)]
    return next((f"version {then} of {name}" for name, then, now in versions if then < now), run.known_fault)


def with_edits_marked(local: Sequence[Result], planned_at: Mapping[str, str]) -> list[Result]:
    """The run that a command asked for last shows how a plug-in, a benchmark and its images are now."""
    in_order = sorted(local, key=lambda run: planned_at.get(run.id, run.environment.finished_at))
    # Two folders of one name are two data sets, not one that has changed.
    latest = {(identity.question_key(run), run.own_data): run for run in in_order}
    of_method = {(identity.reference_key(run), run.method): run for run in in_order}
    references = {identity.reference_key(run): run for run in in_order if run.is_reference}

    def edit(run: Result) -> str:
        now, key = latest[identity.question_key(run), run.own_data], identity.reference_key(run)
        inputs = of_method[key, run.method].inputs
        unchanged = {
            "its images have changed": run.fingerprints.data == now.fingerprints.data,
            "its benchmark was edited": identity.protocol_key(run) == identity.protocol_key(now),
            "its source was edited": run.built_in
            or run.fingerprints.method == of_method[key, run.method].fingerprints.method,
            **{
                f"{PurePath(name).name} was changed": inputs.get(name, digest) == digest
                for name, digest in run.inputs.items()
            },
            "its scratch recipe was edited": not run.is_reference
            or identity.settings_key(run) == identity.settings_key(references[key]),
        }
        return next((reason for reason, same in unchanged.items() if not same), "")

    return [marked(run, edit(run)) for run in local]


def marked(run: Result, reason: str) -> Result:
    return (
        run.with_origin(replace(run.origin, superseded=reason))
        if reason and not run.origin.superseded
        else run
    )
