"""CODA-Prompt's optimiser and schedule, which InfLoRA's authors took over."""

from typing import Literal

from clbench import Schedule, Training


class QuarterCosineAdam(Training):
    optimizer: Literal["sgd", "adam", "adamw"] = "adam"
    weight_decay: float = 0.0
    schedule: Schedule = "quarter-cosine"
    fresh_norm: bool = False
