"""Predictions on held-out images, which reach a method unlabelled and shuffled across tasks."""

import numpy as np
import torch
from torch import Tensor

from clbench.data.images import ImageSet
from clbench.errors import DivergedError, RunError
from clbench.learning.frozen import Frozen, eval_mode, inference_batch_size
from clbench.learning.meter import FlopRate
from clbench.learning.method import Method
from clbench.learning.randomness import random_at, seed_globals
from clbench.learning.task import Lesson
from clbench.progress import progress_bar
from clbench.protocol.splits import Split

# As a share of the logits' spread. GPUs round convolutions to about three digits.
BATCH_CHECK_TOLERANCE = {"cpu": 1e-3, "cuda": 3e-2, "mps": 1e-2}
# Larger ones mask a class, and would make the spread, and so the tolerance, boundless.
MASKED_LOGIT = 1e3


@torch.no_grad()
def logits_for(lesson: Lesson, images: ImageSet) -> Tensor:
    """The logits of the seen classes on the CPU, one row per image, in the order of `images`."""
    method, meter = lesson.method, lesson.meter
    order = random_at(lesson.seed, lesson.index, "evaluation").permutation(len(images))
    size = inference_batch_size(lesson.transform)
    seed_globals(lesson.seed, lesson.index, "evaluation")
    outputs, rate, features = [], FlopRate(), None
    with eval_mode(method), meter.evaluating(), progress_bar("Evaluating", len(images)) as advance:
        if isinstance(method.embed, Frozen) and type(method).forward is Method.forward:
            features = lesson.feature_cache.features(method.embed, images)
        else:
            meter.counts.inference_images += len(images)
        for positions in np.array_split(order, range(size, len(order), size)):
            inputs = (
                lesson.transform.plain(images.read(positions)) if features is None else features[positions]
            )
            with meter.charged(len(positions), rate):
                logits = method(inputs) if features is None else method.head(inputs)
            outputs.append(_checked(logits, len(positions), lesson.classes.stop))
            advance(len(positions))
    logits = torch.cat(outputs).cpu()[np.argsort(order)]
    if logits.isnan().any():
        raise DivergedError(f"The logits after task {lesson.index + 1} hold NaN. Lower the learning rate.")
    return logits


@torch.no_grad()
def is_batch_independent(method: Method, batch: Tensor) -> bool:
    """Whether these images get the same logits alone as together."""
    with eval_mode(method):
        together = method(batch.clone())
        try:
            alone = torch.cat([method(image[None].clone()) for image in batch])
        except (RuntimeError, ValueError, IndexError):
            # What works on a batch and fails on one image, as batch statistics do, depends on the batch.
            return False
    ordinary = together[together.abs() < MASKED_LOGIT]
    spread = float(ordinary.max() - ordinary.min()) if ordinary.numel() else 0.0
    tolerance = BATCH_CHECK_TOLERANCE[batch.device.type]
    return torch.allclose(together, alone, rtol=tolerance / 10, atol=tolerance * spread)


def predict(logits: np.ndarray, labels: np.ndarray, split: Split, *, task_known: bool) -> np.ndarray:
    """Official labels. With `task_known`, an image's own label serves only to find its task's logits."""
    official = np.array(split.class_order)
    if not task_known:
        return official[logits.argmax(axis=1)]
    arrival, chosen = split.arrival(labels), np.zeros(len(labels), dtype=np.int64)
    for classes in split.tasks:
        members = (arrival >= classes.start) & (arrival < classes.stop)
        if members.any():
            chosen[members] = classes.start + logits[members, classes.start : classes.stop].argmax(axis=1)
    return official[chosen]


def _checked(logits: object, images: int, classes: int) -> Tensor:
    if not isinstance(logits, Tensor) or logits.shape != (images, classes):
        got = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise RunError(
            f"The head must give one logit for each of the {classes} classes seen so far, so shape "
            f"{(images, classes)}, but gave {got}. Call self.head.grow(len(task.classes)) in learn: "
            "tasks can differ in size."
        )
    return logits
