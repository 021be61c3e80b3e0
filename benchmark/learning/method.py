"""The class that every method extends."""

from enum import StrEnum
from typing import Any, ClassVar

from clbench.backbones.model import Backbone
from clbench.learning.classifier import Classifier
from clbench.learning.head import LinearHead
from clbench.learning.task import Task
from clbench.protocol.access import Sees, StartsFrom
from clbench.protocol.settings import Recipe, Settings, Training


class Need(StrEnum):
    """What a method requires. It is checked before any data is read."""

    VIT = "vit"
    """A timm VisionTransformer with a class token, as `backbone.net`."""
    MEMORY = "memory"
    """Replay memory: at most `config.memory_size` images, in `Memory` modules."""
    HISTORY = "history"
    """The frozen features of all earlier training images, for `recall`. They are charged as state."""
    BUDGET = "budget"
    """A budget of images: the method is a strategy of continual pretraining."""


class Method(Classifier):
    """Learns from a stream of tasks. All that it carries between them must be in its `state_dict`."""

    Config: ClassVar[type[Settings]] = Recipe
    needs: ClassVar[frozenset[Need]] = frozenset()
    sees: ClassVar[str] = Sees.CURRENT
    starts_from: ClassVar[str] = StartsFrom.PRETRAINED
    trains_backbone: ClassVar[bool] = True
    """False promises that the backbone never changes, which keeps it out of checkpoints."""
    merges_classes: ClassVar[bool] = False
    """True promises that `learn` can add new images to a known class: see `Task.revisited`."""
    learns_single_classes: ClassVar[bool] = False
    """True promises that a task of one class is learnt, although cross-entropy over it is 0."""

    def __init_subclass__(cls) -> None:
        """A class that learns in a way of its own must make these promises itself."""
        own = vars(cls)
        if any(name.endswith(("loss", "learn")) for name in own):
            for promise in {"data_parallel", "merges_classes", "keeps_frozen_weights"} - own.keys():
                setattr(cls, promise, False)

    def __init__(self, backbone: Backbone, config: Any) -> None:
        super().__init__()
        self.config = config
        self.backbone = backbone
        self.head = LinearHead(backbone.num_features)
        self.notes: list[str] = []
        """Remarks for the result, such as a phase that this backbone cannot run. Add them in __init__."""
        if isinstance(config, Training):
            if config.fresh_norm:
                backbone.reset_final_norm()
            if config.batchnorm == "frozen" or getattr(config, "backbone_lr", None) == 0:
                backbone.freeze_batchnorm_statistics()

    @classmethod
    def frozen_after(cls, config: Any) -> int | None:
        """After how many tasks no network trains any more. Only a plan's estimates use it."""
        return None

    def learn(self, task: Task) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define learn(self, task).")
