"""`clbench.check`."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from clbench.errors import InputError
from clbench.inspection.conformance import BENCHMARK, SMALL_SETTINGS, Finding, Inspection
from clbench.learning.method import Need
from clbench.learning.randomness import globals_restored
from clbench.progress import quiet
from clbench.protocol.settings import setting_fields
from clbench.runner.method_loader import LoadedMethod, MethodName
from clbench.runner.plan import Workplace, prepare
from clbench.runner.request import Problems, Target, load_methods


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
        workplace = Workplace(Path(folder), Path(folder), "cpu")
        plan = prepare(method, Target(benchmark=BENCHMARK, backbone=backbone), workplace, [given])
        job = plan.add(plan.setups[0], plan.methods[0], given, BENCHMARK.seeds[0])
        plan.check()
        return Inspection(job).findings()


def _small_settings(method: LoadedMethod) -> dict[str, Any]:
    return {key: value for key, value in SMALL_SETTINGS.items() if key in setting_fields(method.cls.Config)}
