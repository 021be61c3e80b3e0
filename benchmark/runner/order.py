"""All the arguments of one `clbench.run`, from which any process can rebuild the same plan."""

import signal
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clbench.errors import InputError
from clbench.interrupts import terminating_on
from clbench.learning import distributed
from clbench.learning.checkpoints import SnapshotPolicy
from clbench.plugins.loader import MethodName
from clbench.results.schema import Result, TuningLog
from clbench.runner import preflight
from clbench.runner.environment import now
from clbench.runner.execute import Executor, known_tuning_logs
from clbench.runner.plan import Plan, Workplace, add_references, prepare
from clbench.runner.request import Problems, Target, check_setting_keys
from clbench.runner.spec import RunSpec


@dataclass(frozen=True)
class Order:
    methods: MethodName | Sequence[MethodName]
    target: Target
    workplace: Workplace
    seeds: str | int | Sequence[int] | None
    settings: Mapping[str, Any]
    tuned: TuningLog | None
    reference: bool
    snapshots: SnapshotPolicy
    tensorboard: bool
    command: str
    placed_at: str = field(default_factory=now)

    def plan(self) -> Plan:
        given, best = dict(self.settings), _tuned_settings(self.tuned) if self.tuned else {}
        plan = prepare(self.methods, self.target, self.workplace, [given], self.seeds)
        tuned = [loaded for loaded in plan.methods if self.tuned and self.tuned.is_about(loaded.name)]
        if self.tuned and not tuned:
            raise InputError(f"That log tuned {self.tuned.method}, which is not among the methods to run.")
        problems = Problems()
        check_setting_keys(tuned, list(best), problems)
        problems.raise_any()
        configured = [(loaded, best | given if loaded in tuned else given) for loaded in plan.methods]
        for setup in plan.setups:
            for seed in plan.seeds_of(setup):
                plan.add_all(setup, configured, seed)
        if self.reference:
            add_references(plan)
        if distributed.under_torchrun():
            preflight.check_data_parallel(plan.specs)
        return plan

    def carry_out(
        self, plan: Plan, specs: Sequence[RunSpec], signals: Collection[int] = (signal.SIGTERM,)
    ) -> list[Result]:
        logs = [*filter(None, [self.tuned]), *known_tuning_logs(self.workplace.out)]
        executor = Executor(plan.device, self.command, self.snapshots, logs, self.tensorboard, self.placed_at)
        with terminating_on(*signals), distributed.joined(plan.device):
            return executor.run_all(specs)

    def require_portable(self, option: str) -> None:
        methods = [self.methods] if isinstance(self.methods, str | Path | type) else self.methods
        if any(isinstance(method, type) for method in methods):
            raise InputError(
                f"With {option}, other processes load the methods. Give names or files, not classes."
            )


def _tuned_settings(tuning: TuningLog) -> dict[str, Any]:
    if tuning.best is None:
        raise InputError("Every trial of that tuning log failed, so it has no settings to use. Tune again.")
    return tuning.fixed | tuning.best
