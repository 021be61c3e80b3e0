"""Each task brings new classes, and a test image competes among all the classes seen so far."""

from clbench.protocol.scenarios.base import Scenario


class ClassIncremental(Scenario):
    name = "class-incremental"
