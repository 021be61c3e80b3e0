"""The shared training loop. It owns the schedule, progress and snapshots, so every method gets them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clbench.errors import RunError
from clbench.learning.meter import FlopRate
from clbench.learning.optimizers import make_optimizer, rate_factor
from clbench.learning.randomness import random_at, seed_globals
from clbench.learning.state import capture, restore
from clbench.learning.task import Batch, Task
from clbench.progress import progress_bar
from clbench.protocol.settings import Training

# Reading a loss makes the host wait for a GPU, so there it is read only now and then.
GPU_STEPS_BETWEEN_LOSS_CHECKS = 20


def fit(
    task: Task,
    loss: Callable[[Batch], Tensor],
    parameter_groups: Iterable[Mapping[str, Any]],
    recipe: Training | None = None,
) -> None:
    """Minimise `loss` over the task's augmented images.

    Each group is a dict of `params` and `lr`. Only they train, and a group with a rate of 0 is frozen.
    `recipe` defaults to the method's config.
    """
    lesson = task._lesson
    lesson.require_open()
    recipe = recipe or lesson.method.config
    if not isinstance(recipe, Training):
        raise RunError("fit needs a recipe: derive the method's Config from clbench.Recipe, or pass one.")
    groups = _trainable_groups(parameter_groups)
    call, lesson.fit_calls = lesson.fit_calls, lesson.fit_calls + 1
    if groups and len(task):
        with lesson.meter.watching(False):
            _Loop(task, call, groups, recipe).run(loss)
    seed_globals(lesson.seed, task.index, call, "after fit")


class _Loop:
    def __init__(self, task: Task, call: int, groups: list[dict[str, Any]], recipe: Training) -> None:
        self.task, self.lesson, self.call, self.recipe = task, task._lesson, call, recipe
        self.parameters = [parameter for group in groups for parameter in group["params"]]
        owned = set(self.lesson.method.parameters())
        self.loose = [parameter for parameter in self.parameters if parameter not in owned]
        self.optimizer = make_optimizer(groups, recipe)
        self.rates = [group["lr"] for group in self.optimizer.param_groups]
        self.bounds = batch_bounds(len(task), recipe.batch_size)
        self.total = recipe.epochs * len(self.bounds)
        self.flop_rate = FlopRate()
        self.step = 0
        self.unchecked_losses: list[Tensor] = []

    def run(self, loss: Callable[[Batch], Tensor]) -> None:
        checkpoints = self.lesson.checkpoints
        check_every = 1 if self.task.device.type == "cpu" else GPU_STEPS_BETWEEN_LOSS_CHECKS
        with _training_only(self.lesson.method, self.parameters):
            self._resume()
            with progress_bar(f"Task {self.task.index + 1}, training", self.total, self.step) as advance:
                for positions in self._remaining_batches():
                    self._take_step(positions, loss)
                    checkpoints.count_step()
                    saving = self.step == self.total or checkpoints.snapshot_due(self.step)
                    if saving or self.step % check_every == 0:
                        self._require_finite_losses()
                    if saving:
                        self._save()
                    advance(1)

    def _remaining_batches(self) -> Iterator[np.ndarray]:
        first_epoch, done = divmod(self.step, len(self.bounds))
        for epoch in range(first_epoch, self.recipe.epochs):
            random = random_at(self.lesson.seed, self.task.index, self.call, "order", epoch)
            order = random.permutation(len(self.task))
            yield from (order[start:stop] for start, stop in self.bounds[done:])
            done = 0

    def _take_step(self, positions: np.ndarray, loss: Callable[[Batch], Tensor]) -> None:
        position = (self.lesson.seed, self.task.index, self.call, self.step)
        batch = self.task._batch(positions, position, augment=True)
        seed_globals(*position)
        factor = rate_factor(self.recipe, self.step, len(self.bounds))
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate * factor
        # The second step too: a replay memory is still empty in the very first.
        measure = self.step == 1 or self.step % len(self.bounds) == 0
        with self.lesson.meter.charged(len(batch), self.flop_rate, measure=measure):
            value = loss(batch)
            if not isinstance(value, Tensor) or value.numel() != 1:
                raise RunError("The loss given to fit must return a tensor that holds one number.")
            value.backward()
        if self.recipe.clip_norm:
            nn.utils.clip_grad_norm_(self.parameters, self.recipe.clip_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.unchecked_losses.append(value.detach().reshape(()))
        self.step += 1
        self.lesson.meter.counts.steps += 1

    def _require_finite_losses(self) -> None:
        losses, self.unchecked_losses = torch.stack(self.unchecked_losses), []
        if not losses.isfinite().all():
            raise RunError(
                f"The loss is not finite at step {self.step} of task {self.task.index + 1}. "
                "Lower the learning rate or a loss weight, or try --set clip_norm=1."
            )

    def _save(self) -> None:
        content = {
            "step": self.step,
            "method": capture(self.lesson.method),
            "loose": self.loose,
            "optimizer": self.optimizer.state_dict() if self.step < self.total else None,
            "meter": self.lesson.meter.state(),
            "flops_per_image": self.flop_rate.per_image,
        }
        self.lesson.checkpoints.save_fit(self.task.index, self.call, content)

    def _resume(self) -> None:
        saved = self.lesson.checkpoints.load_fit(self.task.index, self.call)
        if saved is None:
            return
        restore(self.lesson.method, saved["method"], self.task.device)
        with torch.no_grad():
            for parameter, value in zip(self.loose, saved["loose"], strict=True):
                parameter.copy_(value)
        if saved["optimizer"] is not None:
            self.optimizer.load_state_dict(saved["optimizer"])
        self.lesson.meter.restore(saved["meter"])
        self.step, self.flop_rate.per_image = saved["step"], saved["flops_per_image"]


def batch_bounds(images: int, batch_size: int) -> list[tuple[int, int]]:
    """A lone last image joins the batch before it, because BatchNorm cannot train on one."""
    starts = list(range(0, images, batch_size))
    if len(starts) > 1 and batch_size > 1 and images - starts[-1] == 1:
        starts.pop()
    return list(zip(starts, [*starts[1:], images], strict=True))


def _trainable_groups(parameter_groups: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    groups = []
    for group in parameter_groups:
        if not isinstance(group, Mapping) or not {"params", "lr"} <= group.keys():
            raise RunError(
                'fit takes a list of groups, each like {"params": module.parameters(), "lr": 0.01}.'
            )
        given = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        parameters = [parameter for parameter in given if parameter.requires_grad and parameter.numel()]
        if parameters and group["lr"] > 0:
            groups.append({**group, "params": parameters})
    return groups


@contextmanager
def _training_only(method: nn.Module, trained: list[Tensor]) -> Iterator[None]:
    """Training mode, with no gradients computed for what does not train."""
    chosen = set(trained)
    resting = [p for p in method.parameters() if p.requires_grad and p not in chosen]
    for parameter in trained:
        parameter.grad = None
    for parameter in resting:
        parameter.requires_grad_(False)
    method.train()
    try:
        yield
    finally:
        for parameter in resting:
            parameter.requires_grad_(True)
