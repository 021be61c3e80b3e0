"""The shared training loop. It owns the schedule, progress and snapshots, so every method gets them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clbench.errors import DivergedError, RunError
from clbench.learning.batches import Budget, Epochs
from clbench.learning.embedded import EmbeddedTask
from clbench.learning.meter import FlopRate
from clbench.learning.optimizers import make_optimizer, rate_factor
from clbench.learning.randomness import seed_globals
from clbench.learning.state import capture, restore
from clbench.learning.task import Task
from clbench.progress import progress_bar
from clbench.protocol.settings import Training

# Reading a loss makes the host wait for a GPU, so there it is read only now and then.
GPU_STEPS_BETWEEN_LOSS_CHECKS = 20
MIN_STEPS_BETWEEN_MEASURES = 50

Loss = Callable[[Any], Tensor]


def fit(
    task: Task | EmbeddedTask,
    loss: Loss | Sequence[Loss],
    parameter_groups: Iterable[Mapping[str, Any]],
    recipe: Training | None = None,
    *,
    budget: int | None = None,
) -> None:
    """Minimise `loss` over the task's augmented images.

    Each group is a dict of `params` and `lr`. Only they train, and a group with a rate of 0 is frozen.
    Of several losses, each takes an optimiser step of its own on every batch. `recipe` defaults to the
    method's config. A `budget` of images replaces its epochs; in pretraining the default is all that is left.
    """
    lesson = task._lesson
    lesson.require_open()
    recipe = recipe or lesson.method.config
    if not isinstance(recipe, Training):
        raise RunError("fit needs a recipe: derive the method's Config from clbench.Recipe, or pass one.")
    groups = _trainable_groups(parameter_groups)
    call, lesson.fit_calls = lesson.fit_calls, lesson.fit_calls + 1
    if groups and len(task):
        shape, position = (len(task), recipe.batch_size), (lesson.seed, task.index, call)
        budget = _spend(task, budget)
        course = (
            Epochs(*shape, recipe.epochs, position) if budget is None else Budget(*shape, budget, position)
        )
        with lesson.meter.watching(False):
            _Loop(task, call, groups, recipe, course, [loss] if callable(loss) else loss).run()
    seed_globals(lesson.seed, task.index, call, "after fit")


def _spend(task: Task | EmbeddedTask, wanted: int | None) -> int | None:
    left = task._lesson.budget
    spent = left if wanted is None else wanted
    if spent is not None and (spent < 1 or (left is not None and spent > left)):
        raise RunError(
            f"fit was given a budget of {spent:,} images. It takes 1 or more, and at most task.budget. "
            "Share that among the calls of fit with budget=N."
        )
    if left is not None and spent is not None:
        task._lesson.budget = left - spent
    return spent


class _Loop:
    def __init__(
        self,
        task: Task | EmbeddedTask,
        call: int,
        groups: list[dict[str, Any]],
        recipe: Training,
        course: Epochs | Budget,
        losses: Sequence[Loss],
    ) -> None:
        self.task, self.lesson, self.call, self.recipe = task, task._lesson, call, recipe
        self.parameters = [parameter for group in groups for parameter in group["params"]]
        owned = set(self.lesson.method.parameters())
        self.loose = [parameter for parameter in self.parameters if parameter not in owned]
        self.optimizer = make_optimizer(groups, recipe)
        self.rates = [group["lr"] for group in self.optimizer.param_groups]
        self.course, self.total, self.losses = course, course.steps, losses
        self.flop_rates = [FlopRate() for _ in losses]
        self.steps_between_measures = max(MIN_STEPS_BETWEEN_MEASURES, len(task) // recipe.batch_size)
        self.step = 0
        self.unchecked_losses: list[Tensor] = []

    def run(self) -> None:
        checkpoints = self.lesson.checkpoints
        check_every = 1 if self.task.device.type == "cpu" else GPU_STEPS_BETWEEN_LOSS_CHECKS
        with _training_only(self.lesson.method, self.parameters):
            self._resume()
            with progress_bar(f"Task {self.task.index + 1}, training", self.total, self.step) as advance:
                for positions in self.course.batches(self.step):
                    self._take_step(positions)
                    checkpoints.count_step()
                    saving = self.step == self.total or checkpoints.snapshot_due(self.step)
                    if saving or self.step % check_every == 0:
                        self._require_finite_losses()
                    if saving:
                        self._save()
                    advance(1)

    def _take_step(self, positions: np.ndarray) -> None:
        position = (self.lesson.seed, self.task.index, self.call, self.step)
        batch = replace(self.task._batch(positions, position, augment=True), step=self.step, steps=self.total)
        seed_globals(*position)
        factor = rate_factor(self.recipe, self.step, self.total, self.course.steps_per_epoch)
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate * factor
        # The second step too: a replay memory is still empty in the very first.
        measure = self.step == 1 or self.step % self.steps_between_measures == 0
        for loss, flop_rate in zip(self.losses, self.flop_rates, strict=True):
            with self.lesson.meter.charged(len(batch), flop_rate, measure=measure):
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
            raise DivergedError(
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
            "flops_per_image": [rate.per_image for rate in self.flop_rates],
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
        self.step, self.flop_rates = saved["step"], list(map(FlopRate, saved["flops_per_image"]))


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
