"""Put weights into a network, and refuse any that do not fit it exactly."""

import re
from pathlib import Path

from torch import nn

from clbench.backbones.blueprint import Adapter, State
from clbench.errors import InputError

# timm declares only a classifier's last layer, and only under its own name.
CLASSIFIER_KEY = re.compile(r"(head|head_dist|fc|classifier|AuxLogits)\..*")
_PATCH_KERNEL = "patch_embed.proj.weight"


def load_strictly(net: nn.Module, state: State, adapt: Adapter | None, path: Path, architecture: str) -> None:
    """Only a classifier may be left over, and only BatchNorm's unused batch counter may be absent."""
    # timm would resample the kernel to another patch size, and so hide a wrong architecture.
    kernel, own_kernel = state.get(_PATCH_KERNEL), dict(net.named_parameters()).get(_PATCH_KERNEL)
    if kernel is not None and own_kernel is not None and kernel.numel() != own_kernel.numel():
        shapes = f"{_PATCH_KERNEL} is {tuple(kernel.shape)}, not {tuple(own_kernel.shape)}"
        raise _misfit(path, architecture, [shapes])
    if "cls_token" in state and (count := register_count(state)) != register_count(net.state_dict()):
        hint = "In timm's names, reg4 stands for four, as in vit_small_patch14_reg4_dinov2"
        raise _misfit(path, architecture, [f"The file has {count} register tokens. {hint}."])
    try:
        state = adapt(state, net) if adapt else state
    except (AssertionError, AttributeError, LookupError, RuntimeError, ValueError) as error:
        raise _misfit(path, architecture, [f"timm could not adapt it: {error}"]) from error
    wanted = net.state_dict()
    declared = getattr(net, "pretrained_cfg", {}).get("classifier") or ()
    classifiers = tuple(f"{name}." for name in ([declared] if isinstance(declared, str) else declared))
    faults = {
        "missing": [key for key in wanted if key not in state and not key.endswith("num_batches_tracked")],
        "unexpected": [
            key
            for key in state
            if key not in wanted and not key.startswith(classifiers) and not CLASSIFIER_KEY.fullmatch(key)
        ],
        "of another shape": [
            f"{key} is {tuple(state[key].shape)}, not {tuple(tensor.shape)}"
            for key, tensor in wanted.items()
            if key in state and state[key].shape != tensor.shape
        ],
    }
    if problems := [_summary(kind, keys) for kind, keys in faults.items() if keys]:
        raise _misfit(path, architecture, problems)
    net.load_state_dict({key: state.get(key, tensor) for key, tensor in wanted.items()})


def register_count(state: State) -> int:
    """Under timm's name for them, or DINOv2's and DINOv3's own."""
    tokens = (state[key] for key in ("reg_token", "register_tokens", "storage_tokens") if key in state)
    return next((tensor.shape[1] for tensor in tokens if tensor.ndim == 3), 0)


def _summary(kind: str, keys: list[str]) -> str:
    return f"{len(keys)} {kind}: {'; '.join(keys[:3])}{'; ...' if len(keys) > 3 else ''}"


def _misfit(path: Path, architecture: str, problems: list[str]) -> InputError:
    lines = "".join(f"\n  {problem}" for problem in problems)
    return InputError(
        f"The weights in {path} do not fit {architecture}:{lines}\n"
        "Name the architecture that they were trained with: --backbone ARCHITECTURE=FILE."
    )
