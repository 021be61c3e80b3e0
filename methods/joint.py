"""Joint training: the slow learner, given all classes as one task. A reference, not a ceiling."""

from clbench import Sees
from clbench.methods.slow_learner import SlowLearner


class Joint(SlowLearner):
    sees = Sees.ALL
