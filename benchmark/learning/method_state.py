"""What a checkpoint holds of a method: its shape, and the tensors that cannot be loaded again."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from xxhash import xxh3_128_hexdigest

from clbench.learning.state import StateError, capture, restore, state_bytes
from clbench.learning.structure import Structure


class LoadedWeights:
    """A backbone as it came from its file, before a method changed it."""

    def __init__(self, backbone: nn.Module, *, reloadable: bool = True) -> None:
        self.bytes = state_bytes(backbone)
        # Not position embeddings: they are resampled, and so may differ in their last bits between machines.
        matrices = [p for name, p in backbone.named_parameters() if name.endswith("weight") and p.ndim > 1]
        matrices = matrices if reloadable else []
        self._first_rows = {_checksum(matrix[:1]) for matrix in matrices}
        self._checksums = set(map(_checksum, matrices))

    def recognise(self, value: object) -> str | None:
        """The checksum of an unchanged matrix. Its first row tells most trained ones at no cost."""
        if not (self._checksums and isinstance(value, Tensor) and value.ndim > 1 and value.numel()):
            return None
        if _checksum(value[:1]) in self._first_rows:
            return checksum if (checksum := _checksum(value)) in self._checksums else None
        return None


def _checksum(tensor: Tensor) -> str:
    content = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return f"{xxh3_128_hexdigest(content.data)}{tuple(tensor.shape)}"


class MethodState:
    """Make it from a method that has learnt nothing yet. Without `loaded`, it captures every tensor."""

    def __init__(self, method: nn.Module, loaded: LoadedWeights | None = None) -> None:
        self._method, self._loaded, self._structure = method, loaded, Structure(method)

    def capture(self, *, whole: bool = False) -> dict[str, Any]:
        state = capture(self._method, whole=whole) | {"structure": self._structure.changes()}
        unchanged = {} if whole else self._unchanged(state["values"])
        state["values"] = {name: value for name, value in state["values"].items() if name not in unchanged}
        return state | {"unchanged": unchanged}

    def restore(self, state: Mapping[str, Any], device: torch.device, *, within_learn: bool = False) -> None:
        """The first release wrote neither `unchanged` nor `structure`.

        `within_learn`, the method has just made anew whatever could not be stored, such as a passing hook.
        """
        values = dict(state["values"])
        if unchanged := state.get("unchanged"):
            present = self._method.state_dict(keep_vars=True)
            # By content, since the method may have moved or copied them. Loading could overwrite a source.
            sources = {checksum: present[name] for name, checksum in self._unchanged(present).items()}
            if lost := [name for name, checksum in unchanged.items() if checksum not in sources]:
                raise StateError(f"The checkpoint leaves out {lost[0]!r}, which no longer loads as it did.")
            copies = {checksum: sources[checksum].detach().clone() for checksum in set(unchanged.values())}
            values |= {name: copies[checksum] for name, checksum in unchanged.items()}
        if "structure" in state and not (within_learn and state["structure"]["obstacles"]):
            self._structure.rebuild(state["structure"], device)
        restore(self._method, {**state, "values": values}, device)

    def _unchanged(self, values: Mapping[str, Any]) -> dict[str, str]:
        distinct = {id(value): value for value in values.values()}
        found = {key: self._loaded and self._loaded.recognise(value) for key, value in distinct.items()}
        return {name: checksum for name, value in values.items() if (checksum := found[id(value)])}
