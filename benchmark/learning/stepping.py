"""One optimiser step: over the parts of a batch, at the run's precision, and across its processes."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from clbench.errors import RunError
from clbench.learning import distributed
from clbench.learning.batch import LabelledBatch
from clbench.learning.context import TaskContext
from clbench.learning.meter import FlopRate
from clbench.learning.optimizers import make_optimizer
from clbench.learning.randomness import seed_globals
from clbench.learning.shared_batchnorm import SharedBatchNorm, has_live_batchnorm
from clbench.protocol.settings import Training

# Each call of fit starts anew, and torch's 65,536 would have short tasks skip their first steps.
INITIAL_LOSS_SCALE = 1024.0

Loss = Callable[[Any], Tensor]


class _LossModule(nn.Module):
    """DDP averages the gradients of a module's parameters, whatever its forward does."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        self.trained = nn.ParameterList(parameters)

    def forward(self, loss: Loss, batch: LabelledBatch) -> Tensor:
        return loss(batch)


class Stepper:
    def __init__(self, context: TaskContext, groups: list[dict[str, Any]], recipe: Training) -> None:
        self.context, self.recipe, self.compute_mode = context, recipe, context.method.backbone.compute_mode
        self.parameters = [parameter for group in groups for parameter in group["params"]]
        self.optimizer = make_optimizer(groups, recipe)
        self._rates = [group["lr"] for group in self.optimizer.param_groups]
        self._scaler = torch.GradScaler(
            self.compute_mode.device_type,
            init_scale=INITIAL_LOSS_SCALE,
            enabled=self.compute_mode.dtype == torch.float16,
        )
        self._shares_batchnorm = distributed.size() > 1 and has_live_batchnorm(context.method)
        self._parallel: DistributedDataParallel | None = None
        if distributed.size() > 1:
            if not all(isinstance(parameter, nn.Parameter) for parameter in self.parameters):
                raise RunError("Under torchrun, all that fit trains must be an nn.Parameter.")
            # Every process has built the same weights from the same seed.
            self._parallel = DistributedDataParallel(
                _LossModule(self.parameters), init_sync=False, find_unused_parameters=True
            )

    def scale_rates(self, factor: float) -> None:
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * factor + group.get("final_lr", 0) * (1 - factor)

    def step(self, loss: Loss, parts: Sequence[LabelledBatch], rate: FlopRate, *, measure: bool) -> Tensor:
        """Returns this process's loss, weighted so that the mean over processes is the batch's."""
        values = []
        for part in parts:
            share, first = part._share, part is parts[0]
            if not share.is_whole:
                seed_globals(*part._position, share.own.start)
            measuring = (measure and first) or rate.per_image is None
            full = share.whole == self.recipe.batch_size and len(part) == len(parts[0])
            times, meter = len(share.together) / len(part), self.context.meter
            with (
                self.compute_mode.compiling_if(full and not (measuring or self._shares_batchnorm)),
                meter.charged(len(part), rate, measure=measuring, times=times),
                self._holding_back(part is not parts[-1]),
            ):
                compiles = self.compute_mode.compiling and not self.compute_mode.has_compiled
                with meter.phase("compiling" if compiles else "training"):
                    values.append(self._backward(loss, part))
        while self.context.offers:
            memory, offers = self.context.offers.popitem()
            memory._accept(offers, shared=distributed.size() > 1)
        if self.recipe.clip_norm:
            self._scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.parameters, self.recipe.clip_norm)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.optimizer.zero_grad()
        return values[0] if len(values) == 1 else torch.stack(values).sum()

    def _holding_back(self, wanted: bool) -> AbstractContextManager[Any]:
        """Gradients cross between processes only once a step."""
        return self._parallel.no_sync() if self._parallel and wanted else nullcontext()

    def _backward(self, loss: Loss, part: LabelledBatch) -> Tensor:
        share = part._share
        with SharedBatchNorm() if self._shares_batchnorm and share.is_spread else nullcontext():
            value = self._parallel(loss, part) if self._parallel else loss(part)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise RunError("The loss given to fit must return a tensor that holds one number.")
        if not share.is_whole:
            value = value * (len(part) / share.whole * (distributed.size() if share.is_spread else 1))
        self._scaler.scale(value).backward()
        return value.detach().reshape(())

    def state(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "scaler": self._scaler.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        # Files hold tensors in the standard layout, and fused optimisers assume each parameter's own.
        for parameter, values in self.optimizer.state.items():
            for name, value in values.items():
                if isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape:
                    values[name] = torch.empty_like(parameter).copy_(value)
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
