"""A scenario decides which images each task brings, and what is asked of a method after it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import AfterValidator

from clbench.protocol.access import Sees
from clbench.protocol.splits import Split, task_sizes

Kind = Literal["incremental", "probe", "pretraining"]


class Evaluation(NamedTuple):
    """The test images of `tasks` each choose one of `logits`."""

    tasks: range
    logits: range
    answers: range | None = None
    """The places in the order of arrival that the logits stand for, if not their own."""


@dataclass(frozen=True)
class TaskSpec:
    """One call of a method's `learn`, and the tests after it."""

    classes: range
    """The new ones, as places in the order of arrival. Its images may also show earlier classes."""
    own: range
    """The benchmark's tasks that it stands for: one, unless the method sees all at once."""
    visible: range
    """Those whose training images the method gets."""
    tests: list[list[Evaluation]]
    """One list for each row of predictions."""
    budget: int | None = None
    """The images that it may train on."""


class Scenario:
    """A subclass registers itself under its `name`, and overrides what differs from these defaults."""

    name: ClassVar[str]
    kind: ClassVar[Kind] = "incremental"
    """Its layout on the leaderboard."""
    columns: ClassVar[dict[str, str]] = {
        "Last-Acc": "last_acc",
        "Inc-Acc": "inc_acc",
        "Learning": "learning_acc",
        "Forgetting": "forgetting",
    }
    """Titles, and fields of `Metrics`. The first is the score."""
    example_methods: ClassVar[str] = "slca"
    """What an empty page suggests to run."""
    task_count: ClassVar[int | None] = None
    """The number of tasks, where it is fixed."""
    reference_seeds: ClassVar[int | None] = 1
    """On how many of the benchmark's seeds the scratch reference runs; None for all."""
    needs_every_class: ClassVar[bool] = True
    """Whether each class must have training images."""
    by_domain: ClassVar[bool] = False
    """Whether the tasks are the domains of the data set."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            SCENARIOS[cls.name] = cls()

    @property
    def score(self) -> str:
        return next(iter(self.columns.values()))

    def task_sizes(self, classes: int, tasks: int) -> tuple[int, ...]:
        """How many new classes each task brings, where the benchmark does not list that."""
        return task_sizes(classes, tasks)

    def class_count(self, split: Split) -> int:
        """How many logits a method ends with."""
        return len(split.class_order)

    def method_labels(self, split: Split, labels: np.ndarray) -> np.ndarray:
        """Official labels as a method knows them."""
        return split.arrival(labels)

    def task_of(self, split: Split, labels: np.ndarray) -> np.ndarray:
        """The task of each image, from the official labels of a training or test set in canonical order."""
        members = [np.isin(labels, split.official(classes)) for classes in split.tasks]
        return np.select(members, list(range(len(members))), -1)

    def evaluations(self, split: Split, task: int) -> list[Evaluation]:
        """What is tested after this task."""
        return [Evaluation(range(task + 1), logits=range(split.tasks[task].stop))]

    def tasks(self, split: Split, sees: str, budget: int | None) -> list[TaskSpec]:
        """A method that sees all tasks at once learns once, and is then tested as after each."""
        every = range(len(split.tasks))
        tests = [self.evaluations(split, task) for task in every]
        if sees == Sees.ALL:
            return [TaskSpec(range(len(split.class_order)), every, every, tests, budget)]
        own = [range(task, task + 1) for task in every]
        visible = [range(task + 1) for task in every] if sees == Sees.SO_FAR else own
        return [TaskSpec(split.tasks[at], own[at], visible[at], [tests[at]], budget) for at in every]

    def progress(self, split: Split, by_task: Sequence[float], pooled: float) -> tuple[str, dict[str, float]]:
        """From the accuracies after a task: a line for the terminal, and figures for the run's log."""
        return f"after task {len(by_task)} of {len(split.tasks)}: {pooled:.1f}%", {"accuracy": pooled}


SCENARIOS: dict[str, Scenario] = {}


def _registered(name: str) -> str:
    if name not in SCENARIOS:
        raise ValueError(f"{name!r} is no scenario. Choose from {', '.join(sorted(SCENARIOS))}")
    return name


ScenarioName = Annotated[str, AfterValidator(_registered)]
