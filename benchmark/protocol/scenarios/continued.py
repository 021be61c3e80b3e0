"""One more task for a trained model. A test image competes among its earlier classes and the new ones."""

from typing import ClassVar

from clbench.protocol.scenarios.base import Scenario


class Continued(Scenario):
    name = "continued"
    columns: ClassVar = {"Accuracy": "last_acc"}
    task_count = 1
    # The earlier images are gone, so nothing can train on all classes at once.
    reference_seeds = 0
    needs_every_class = False
