"""Models and checkpoints of version 1 of derpp and ranpac, as the state of today's classes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clbench.learning.checkpoints import load_checkpoint
from clbench.learning.method import Method
from clbench.learning.state import FORMAT_VERSION, save_tree
from clbench.plugins.registry import built_in_versions
from clbench.protocol.stream import Lesson


class MLPWithAdapter(nn.Module):
    """In version 1 of ranpac, an adapter read what the LayerNorm gave the MLP."""

    def __init__(self, mlp: nn.Module, features: int, width: int) -> None:
        super().__init__()
        self.mlp = mlp
        self.adapter = nn.Sequential(nn.Linear(features, width), nn.ReLU(), nn.Linear(width, features))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.mlp(tokens) + 0.1 * self.adapter(tokens)


def upgrade_note(method: str, version: int | None) -> list[str]:
    name = method.partition("+")[0]
    if version in (None, now := built_in_versions().get(name)):
        return []
    return [f"It began as version {version} of {name}, and trained on as version {now}."]


def model_settings(method: str, version: int | None, config: dict[str, Any]) -> dict[str, Any]:
    """The adapters of ranpac's version 1 lie within its backbone, so it gets no others."""
    return config | {"adapter_width": 0} if (method, version) == ("ranpac", 1) else config


def model_state(method: Method, name: str, version: int | None, state: dict[str, Any]) -> dict[str, Any]:
    """The state to restore. It may first give the newly built `method` the modules that this needs."""
    if (name, version) == ("ranpac", 1):
        for key, weight in state["values"].items():
            if key.endswith(".mlp.adapter.0.weight"):
                path = key.removesuffix(".adapter.0.weight")
                adapted = MLPWithAdapter(method.get_submodule(path), *weight.shape[::-1])
                method.set_submodule(path, adapted.to(method.head.projection.device))
        return {key: value for key, value in state.items() if key != "structure"}
    return _with_future_classes(state) if (name.partition("+")[0], version) == ("derpp", 1) else state


def upgrade_checkpoints(folder: Path, versions: Mapping[str, int], method: str) -> None:
    """Of derpp's version 1. The task that was under way starts again, because its optimiser differs."""
    if method.partition("+")[0] != "derpp" or versions.get("derpp", 1) != 1:
        return
    for path in folder.glob("*.safetensors"):
        saved = load_checkpoint(path)
        if saved and not any("future." in key for key in saved["method"]["values"]):
            if "stepper" in saved:
                path.unlink()
            else:
                save_tree(path, saved | {"method": _with_future_classes(saved["method"])}, FORMAT_VERSION)


def _with_future_classes(state: dict[str, Any]) -> dict[str, Any]:
    """Version 2 of derpp has a second head, for the classes to come. It is empty until a task begins."""
    values = state["values"]
    owner, features = "learner." if "learner.head.weight" in values else "", values["head.weight"].shape[1]
    empty: dict[str, Any] = {"_extra_state": []}
    for prefix in ("", "frozen_"):
        empty |= {f"{prefix}weight": torch.empty(0, features), f"{prefix}bias": torch.empty(0)}
    future = {f"{owner}future.{key}": value for key, value in empty.items()}
    return {key: value for key, value in state.items() if key != "structure"} | {"values": values | future}


def rows_of_untested_trial(lessons: Sequence[Lesson], latest: Sequence[np.ndarray]) -> list[Tensor]:
    """The trials of 38e84b5 kept no predictions. Only the last row counted, so it stands for all."""
    return [torch.from_numpy(latest[-1]) for lesson in lessons for _ in lesson.tested_as]
