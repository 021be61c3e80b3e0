"""The content of `analysis.json`."""

from typing import Any

from clbench.results.schema import SCHEMA_VERSION, Record


class Trajectory(Record):
    """One value after each task."""

    method: str
    run_id: str
    accuracy: list[float]
    probe: list[float]
    cka_to_pretrained: list[float]
    cka_to_joint: list[float]


class Study(Record):
    benchmark: str
    backbone: str
    seed: int
    overrides: dict[str, Any]
    pretrained_probe: float
    joint: Trajectory
    methods: list[Trajectory]


class Studies(Record):
    schema_version: int = SCHEMA_VERSION
    studies: list[Study]
