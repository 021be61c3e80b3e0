"""Each task brings new classes, and a test image competes only among those of its own task."""

from typing import ClassVar

from clbench.protocol.scenarios.base import Evaluation, Scenario
from clbench.protocol.splits import Split


class TaskIncremental(Scenario):
    name = "task-incremental"
    columns: ClassVar = {"Avg-Acc": "avg_acc", "Learning": "learning_acc", "Forgetting": "forgetting"}
    example_methods = "linear"

    def evaluations(self, split: Split, task: int) -> list[Evaluation]:
        seen = split.tasks[: task + 1]
        return [Evaluation(range(at, at + 1), logits=classes) for at, classes in enumerate(seen)]
