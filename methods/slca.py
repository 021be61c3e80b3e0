"""SLCA: Slow Learner with Classifier Alignment (Zhang et al., ICCV 2023)."""

from clbench.methods.align import Aligned
from clbench.methods.slow_learner import SlowLearner

SLCA = Aligned(SlowLearner)
