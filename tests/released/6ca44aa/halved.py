"""The slow learner at half its loss."""

from clbench.methods.slow_learner import SlowLearner


class Halved(SlowLearner):
    def loss(self, batch):
        return super().loss(batch) / 2
