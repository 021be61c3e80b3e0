"""GDumb (Prabhu et al., 2020): keep a balanced memory, and learn from nothing else."""

from copy import deepcopy

from torch import Tensor
from torch.nn import functional as F

from clbench import Backbone, Batch, LinearHead, Task, fit
from clbench.methods.rehearsal import Rehearsal, RehearsalRecipe, rebalance


class GDumb(Rehearsal):
    data_parallel = merges_classes = True

    def __init__(self, backbone: Backbone, config: RehearsalRecipe) -> None:
        super().__init__(backbone, config)
        self.pretrained = deepcopy(backbone).requires_grad_(False)

    def learn(self, task: Task) -> None:
        rebalance(self.memory, task)
        self.backbone.load_state_dict(self.pretrained.state_dict())
        task_sizes = [*self.head.task_sizes, len(task.classes)]
        self.head = LinearHead(self.backbone.num_features).to(task.device)
        for size in task_sizes:
            self.head.grow(size, train_old=True)
        fit(task.select([]).with_memory(self.memory), self.loss, self.parameter_groups())

    def loss(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self(batch.images), batch.labels)
