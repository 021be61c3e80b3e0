"""Which data and weights a method asks for. A method may also give a member's value, as plain text."""

from enum import StrEnum


class Sees(StrEnum):
    """Which training images a method's task holds."""

    CURRENT = "current"
    """Each task's own images. In pretraining, those of B."""
    SO_FAR = "earlier"
    """Each task's images and those of all tasks before it. In pretraining, A and B."""
    ALL = "all"
    """The whole stream as one task."""
    PREVIOUS_STAGE = "previous"
    """In pretraining, A alone."""


class StartsFrom(StrEnum):
    """Which weights a method's backbone has at first."""

    PRETRAINED = "pretrained"
    RANDOM = "random"
    """Outside pretraining, such a method gets the benchmark's scratch recipe."""
    PARENT = "previous"
    """All that its parent run learnt. In pretraining, the parent is stage A."""
