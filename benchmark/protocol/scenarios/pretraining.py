"""Continual pretraining on two sets of classes, A and B. A run learns once, and is tested on both."""

from collections.abc import Sequence

from clbench.protocol.access import Sees
from clbench.protocol.scenarios.base import Evaluation, Scenario, TaskSpec
from clbench.protocol.splits import Split

A, B, BOTH = range(1), range(1, 2), range(2)


class Pretraining(Scenario):
    name = kind = "pretraining"
    example_methods = "continual,warm-start,retrain"
    task_count = 2
    # Its probes have references of their own.
    reference_seeds = 0

    def tasks(self, split: Split, sees: str, budget: int | None) -> list[TaskSpec]:
        own = A if sees == Sees.PREVIOUS_STAGE else B
        visible = BOTH if sees in (Sees.SO_FAR, Sees.ALL) else own
        classes = split.tasks[own.start]
        return [TaskSpec(classes, own, visible, [[Evaluation(BOTH, logits=range(classes.stop))]], budget)]

    def progress(self, split: Split, by_task: Sequence[float], pooled: float) -> tuple[str, dict[str, float]]:
        a, b = by_task
        figures = {"accuracy_a": a, "accuracy_b": b, "accuracy_all": pooled}
        return f"on A's classes {a:.1f}%, on B's {b:.1f}%, on all {pooled:.1f}%", figures
