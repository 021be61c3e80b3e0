"""BatchNorm over the images of all processes.

torch's SyncBatchNorm would replace a method's modules, so this replaces the call: on CUDA with the
function behind that module, and elsewhere, where it has no kernels, with plain operations.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn import functional as F
from torch.nn.modules._functions import SyncBatchNorm
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from clbench.learning import distributed


def has_live_batchnorm(module: nn.Module) -> bool:
    return any(isinstance(part, _BatchNorm) and part.training for part in module.modules())


class SharedBatchNorm(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (_batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))


def _batch_norm(
    inputs: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training:
        return F.batch_norm(inputs, running_mean, running_var, weight, bias, False, momentum, eps)
    if inputs.is_cuda:
        statistics = running_mean, running_var, eps, momentum
        return SyncBatchNorm.apply(inputs, weight, bias, *statistics, dist.group.WORLD, distributed.size())
    axes, shape = [0, *range(2, inputs.ndim)], (-1, *[1] * (inputs.ndim - 2))
    own_count = inputs.numel() // inputs.shape[1]
    variance, mean = torch.var_mean(inputs.float(), dim=axes, correction=0)
    # In float64, because the variance is a difference of these sums.
    variance, mean = (
        part.double().nan_to_num() if not own_count else part.double() for part in (variance, mean)
    )
    count, total, squares = distributed.summed(
        own_count * torch.stack([torch.ones_like(mean), mean, variance + mean**2])
    )
    mean, variance = (total / count).float(), (squares / count - (total / count) ** 2).clamp(min=0).float()
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean, momentum)
            running_var.lerp_(variance * (count / (count - 1)).float(), momentum)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    return torch.addcmul(shift.view(shape), inputs, scale.view(shape)).to(inputs.dtype)
