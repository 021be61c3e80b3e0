"""One small task, which measures how well a backbone transfers."""

from typing import ClassVar

from clbench.protocol.scenarios.base import Scenario


class Probe(Scenario):
    name = kind = "probe"
    columns: ClassVar = {"Accuracy": "last_acc"}
    example_methods = "finetune"
    task_count = 1
    # With so few images, one run is noisy.
    reference_seeds = None
    # VTAB-1k's 800 images need not hold every class.
    needs_every_class = False
