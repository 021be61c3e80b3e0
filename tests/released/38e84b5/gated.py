import torch
from torch import nn

from clbench.methods.slow_learner import SlowLearner


class Gate(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(1 + torch.rand(width))

    def hook(self, _module, _inputs, features):
        return features * self.gain


class Gated(SlowLearner):
    def learn(self, task):
        if task.index == 0:
            self.gate = Gate(self.backbone.num_features)
            self.backbone.register_forward_hook(self.gate.hook)
        super().learn(task)
