"""`clbench.check`."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from clbench.errors import InputError, Problems
from clbench.inspection.conformance import (
    BENCHMARK,
    DOMAINS,
    PRETRAINING,
    REBUILT,
    SMALL_SETTINGS,
    Finding,
    Inspection,
)
from clbench.learning.method import Need
from clbench.learning.randomness import globals_restored
from clbench.plugins.loader import LoadedMethod, MethodName
from clbench.progress import quiet
from clbench.protocol.benchmark import Benchmark
from clbench.protocol.settings import setting_fields
from clbench.runner.execute import Executor
from clbench.runner.plan import prepare
from clbench.runner.preflight import can_learn_domains
from clbench.runner.request import RunRequest
from clbench.runner.resolve import load_methods


def check(
    method: MethodName, *, settings: Mapping[str, Any] | None = None, backbone: str | None = None
) -> list[Finding]:
    """Test a method against each rule, on the CPU, with a tiny model and no download."""
    problems = Problems()
    loaded = load_methods(method, problems)
    problems.raise_any()
    if len(loaded) > 1:
        raise InputError("Check one method at a time.")
    given = _small_settings(loaded[0]) | dict(settings or {})
    needs_vit = Need.VIT in loaded[0].cls.needs
    chosen = backbone or ("tiny-vit" if needs_vit else "tiny-resnet")
    benchmark = PRETRAINING if Need.BUDGET in loaded[0].cls.needs else BENCHMARK
    with _inspection(method, given, benchmark, chosen) as inspection:
        findings = inspection.findings()
    if any(found.outcome != "passed" for found in findings):
        return findings
    if benchmark is BENCHMARK and can_learn_domains(loaded[0].cls):
        with _inspection(method, given, DOMAINS, chosen) as inspection:
            findings.append(inspection.on_domains())
    if backbone or needs_vit or loaded[0].built_in:
        return findings
    # Many methods add their adapters only to a ViT. One that cannot run on a ViT at all breaks no rule.
    with suppress(InputError), _inspection(method, given, benchmark, "tiny-vit") as inspection:
        for found in inspection.findings():
            if (found.rule, found.outcome) == (REBUILT, "failed"):
                found = replace(found, advice=f"With --backbone tiny-vit: {found.advice}")
                return [found if other.rule == REBUILT else other for other in findings]
    return findings


@contextmanager
def _inspection(
    method: MethodName, given: dict[str, Any], benchmark: Benchmark, backbone: str
) -> Iterator[Inspection]:
    with tempfile.TemporaryDirectory() as folder, globals_restored(), quiet():
        request = RunRequest(method, benchmark=benchmark, backbone=backbone, out=folder, device="cpu")
        plan = prepare(request, [given])
        plan.add_all(plan.setups[0], [(plan.methods[0], given)], benchmark.seeds[0])
        plan.check()
        *stage_a, spec = plan.specs
        Executor(plan).run_all(stage_a)
        yield Inspection(spec)


def _small_settings(method: LoadedMethod) -> dict[str, Any]:
    keys = setting_fields(method.cls.Config).keys() - (
        {"epochs"} if Need.BUDGET in method.cls.needs else set()
    )
    return {key: value for key, value in SMALL_SETTINGS.items() if key in keys}
