"""`clbench.check`."""

import tempfile
from collections.abc import Mapping
from typing import Any

from clbench.errors import InputError, Problems
from clbench.inspection.conformance import BENCHMARK, PRETRAINING, SMALL_SETTINGS, Finding, Inspection
from clbench.learning.method import Need
from clbench.learning.randomness import globals_restored
from clbench.plugins.loader import LoadedMethod, MethodName
from clbench.progress import quiet
from clbench.protocol.settings import setting_fields
from clbench.runner.execute import Executor
from clbench.runner.plan import prepare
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
    backbone = backbone or ("tiny-vit" if Need.VIT in loaded[0].cls.needs else "tiny-resnet")
    with tempfile.TemporaryDirectory() as folder, globals_restored(), quiet():
        benchmark = PRETRAINING if Need.BUDGET in loaded[0].cls.needs else BENCHMARK
        request = RunRequest(method, benchmark=benchmark, backbone=backbone, out=folder, device="cpu")
        plan = prepare(request, [given])
        plan.add_all(plan.setups[0], [(plan.methods[0], given)], benchmark.seeds[0])
        plan.check()
        *stage_a, spec = plan.specs
        Executor(plan).run_all(stage_a)
        return Inspection(spec).findings()


def _small_settings(method: LoadedMethod) -> dict[str, Any]:
    keys = setting_fields(method.cls.Config).keys() - (
        {"epochs"} if Need.BUDGET in method.cls.needs else set()
    )
    return {key: value for key, value in SMALL_SETTINGS.items() if key in keys}
