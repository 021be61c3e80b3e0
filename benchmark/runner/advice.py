"""What to try after a run has failed. Advice is given only where the error itself bears it out."""

import re

import torch

from clbench.learning.head import LinearHead
from clbench.learning.method import Method

# CUDA has an error class of its own. The CPU and MPS have only their words.
_OUT_OF_MEMORY = re.compile(r"DefaultCPUAllocator|out of memory")
# How a label without a logit shows: in a loss, in a reduction, and on CUDA.
_MISSING_LOGITS = re.compile(r"out of bounds|non-zero size|smaller than num_classes|device-side assert")

BATCHNORM_ADVICE = (
    "BatchNorm cannot update its statistics from one image. Use --set batch_size=2 or more, with two images "
    "or more in each task, or --set batchnorm=frozen."
)


def is_lone_batchnorm(error: BaseException) -> bool:
    return "more than 1 value per channel" in str(error)


def advise_on_batchnorm(error: BaseException) -> None:
    if is_lone_batchnorm(error):
        error.add_note(BATCHNORM_ADVICE)


def is_out_of_memory(error: BaseException) -> bool:
    said = isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))
    return isinstance(error, torch.OutOfMemoryError) or bool(said)


def advise_on_memory(error: BaseException, images_at_once: int) -> None:
    if is_out_of_memory(error):
        error.add_note(
            f"Try --micro-batch {max(2, images_at_once // 2)}: it works through the same batch in parts."
        )


def advise_on_head(error: BaseException, method: Method, classes: range) -> None:
    """An add-on's own head grows last, so any head that has grown clears the method."""
    sizes = [sum(part.task_sizes) for part in method.modules() if isinstance(part, LinearHead)]
    if sizes and max(sizes) < classes.stop and _MISSING_LOGITS.search(str(error)):
        error.add_note("The head has not grown: does learn call self.head.grow(len(task.classes))?")
