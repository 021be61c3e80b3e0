"""The classes stay, and each task brings their images from a new domain. Tests do not name the domain.

A class has one official label in each domain, so a task is still a range of labels. A method sees only the
class, and its answer is stored as the label of that class in the image's own domain.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from clbench.protocol.scenarios.base import Evaluation, Scenario, TaskSpec
from clbench.protocol.splits import Split


class DomainIncremental(Scenario):
    name = "domain-incremental"
    columns: ClassVar = {
        "Last-Acc": "last_acc",
        "Avg-Acc": "avg_acc",
        "Unseen": "unseen_acc",
        "Forgetting": "forgetting",
    }
    example_methods = "finetune,slca,ncm"
    by_domain = True
    # DomainNet's paintings lack a class.
    needs_every_class = False

    def class_count(self, split: Split) -> int:
        return split.task_sizes[0]

    def method_labels(self, split: Split, labels: np.ndarray) -> np.ndarray:
        return labels % self.class_count(split)

    def evaluations(self, split: Split, task: int) -> list[Evaluation]:
        """Every domain is tested, also those that have not arrived."""
        logits = range(self.class_count(split))
        return [Evaluation(range(at, at + 1), logits, own) for at, own in enumerate(split.tasks)]

    def tasks(self, split: Split, sees: str, budget: int | None) -> list[TaskSpec]:
        count = self.class_count(split)
        tasks = super().tasks(split, sees, budget)
        return [replace(task, classes=range(count if at else 0, count)) for at, task in enumerate(tasks)]

    def progress(self, split: Split, by_task: Sequence[float], pooled: float) -> tuple[str, dict[str, float]]:
        each = ", ".join(f"{accuracy:.1f}%" for accuracy in by_task)
        return f"on each domain {each}; on all {pooled:.1f}%", {"accuracy_all": pooled}
