"""Counts the images that a method keeps, and holds it to what it declared."""

import gc

from clbench.learning.context import TaskContext
from clbench.learning.memory import Memory, MemoryLimitError
from clbench.learning.method import Method, Need


def images_in_memory(method: Method, context: TaskContext, memory_size: int) -> int:
    context.filled_memories.difference_update(method.modules())
    if context.filled_memories:
        # One that was only a local variable of learn may still await collection.
        gc.collect()
    if context.filled_memories:
        raise MemoryLimitError(
            "The method keeps a Memory where no checkpoint or count sees it. Make it an attribute in "
            "__init__, or put several in an nn.ModuleList."
        )
    held = sum(len(part) for part in method.modules() if isinstance(part, Memory))
    if held and Need.MEMORY not in method.needs:
        raise MemoryLimitError(
            "The method keeps images in a Memory without saying so. Declare `needs = "
            "frozenset({Need.MEMORY})` and give its Config a `memory_size`."
        )
    if held > memory_size:
        raise MemoryLimitError(
            f"The method overfills its memory: it keeps {held} images, and memory_size allows {memory_size} "
            "in all. Build it as Memory(config.memory_size), and make room with memory.keep(...)."
        )
    return held
