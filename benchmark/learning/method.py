"""The class that every method extends."""

from collections.abc import Callable
from enum import StrEnum
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from torch import Tensor, nn

from clbench.backbones.model import Backbone
from clbench.learning.head import LinearHead
from clbench.protocol.settings import Recipe, Settings, Training

if TYPE_CHECKING:
    from clbench.learning.task import Task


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


Sees = Literal["current", "earlier", "previous", "all"]
StartsFrom = Literal["pretrained", "random", "previous"]


class Method(nn.Module):
    """Learns from a stream of tasks. All that it carries between them must be in its `state_dict`."""

    Config: ClassVar[type[Settings]] = Recipe
    needs: ClassVar[frozenset[Need]] = frozenset()
    sees: ClassVar[Sees] = "current"
    """A task's data: its own, its own and the earlier tasks', or the whole stream as one task.

    In pretraining these are B, A and B, and A and B; `previous` is A alone.
    """
    starts_from: ClassVar[StartsFrom] = "pretrained"
    """`random` gets the benchmark's scratch recipe. In pretraining it is `random` or `previous`: stage A."""
    trains_backbone: ClassVar[bool] = True
    """False promises that the backbone never changes, which keeps it out of checkpoints."""
    data_parallel: ClassVar[bool] = False
    """True promises that the loss is right on a part of a batch, so that `torchrun` can share a run."""

    head: Any
    """A module from features to the logits of the seen classes, in order of arrival."""

    def __init_subclass__(cls) -> None:
        """A class that learns in a way of its own must make that promise itself."""
        own = vars(cls)
        if "data_parallel" not in own and any(name.endswith(("loss", "learn")) for name in own):
            cls.data_parallel = False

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

    def learn(self, task: "Task") -> None:
        raise NotImplementedError(f"{type(self).__name__} must define learn(self, task).")

    if TYPE_CHECKING:
        # Typed as an attribute, because a method may assign Frozen(backbone) to it.
        embed: Callable[[Tensor], Tensor]
    else:

        def embed(self, images: Tensor) -> Tensor:
            return self.backbone(images)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.embed(images))
