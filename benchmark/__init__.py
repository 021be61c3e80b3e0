"""clbench: benchmarks for continual learning with pre-trained vision models.

The public names are those of __init__.pyi. They load on first use, so that `clbench --help` needs no torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
