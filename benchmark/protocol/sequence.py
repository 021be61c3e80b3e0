"""The stages of continual pretraining, each with its own data (Galashov et al., 2023, section 3).

A run learns one stage. For it, all earlier stages together are A, and its own is B.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveInt, TypeAdapter, model_validator

from clbench.data.catalog import DATASETS
from clbench.progress import quiet
from clbench.protocol.class_names import labels_named
from clbench.protocol.settings import Settings


class StageData(Settings):
    name: str = Field(min_length=1, max_length=100)
    dataset: str
    classes: tuple[NonNegativeInt, ...] = Field(min_length=1)
    """All of the data set's, unless given by label or by name."""
    train_per_class: PositiveInt | None = None
    test_per_class: PositiveInt | None = None
    test_labels: str | None = None
    """As a benchmark's, of this stage and those before it."""

    @model_validator(mode="before")
    @classmethod
    def _with_labels(cls, values: Any) -> Any:
        if not (isinstance(values, dict) and isinstance(dataset := values.get("dataset"), str)):
            return values
        given = values.get("classes")
        if given is None:
            given = list(range(_class_count(dataset)))
        return values | {
            "classes": labels_named(given, dataset) if isinstance(given, list | tuple) else given
        }


def last_stage_protocol(listed: Any) -> dict[str, Any]:
    """The fields of a benchmark that follow from its sequence. Labels run on from stage to stage."""
    stages = TypeAdapter(dict[str, tuple[StageData, ...]]).validate_python({"sequence": listed})["sequence"]
    _require_distinct(stages)
    *earlier, last = sizes = [len(stage.classes) for stage in stages]
    if len(sizes) < 2:
        raise ValueError("a sequence needs at least two stages")
    return {
        "sequence": stages,
        "dataset": " + ".join(stage.dataset for stage in stages),
        "tasks": 2,
        "task_sizes": (sum(earlier), last),
        "class_order": "natural",
        "test_labels": stages[-1].test_labels,
    }


def _require_distinct(stages: Sequence[StageData]) -> None:
    for stage in stages:
        if len(set(stage.classes)) < len(stage.classes):
            raise ValueError(f"the stage {stage.name!r} lists a class twice")
    for one, other in combinations(stages, 2):
        if one.name == other.name:
            raise ValueError(f"two stages are named {one.name!r}. Rename one")
        if one.dataset == other.dataset and set(one.classes) & set(other.classes):
            raise ValueError(f"the stages {one.name!r} and {other.name!r} share classes. Give each its own")


def _class_count(dataset: str) -> int:
    if dataset in DATASETS:
        return DATASETS[dataset].classes
    from clbench.data.locate import class_names_of

    with quiet():
        return len(class_names_of(dataset))
