"""The 1,797 handwritten digits that come with scikit-learn."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np

from clbench.data.catalog import DATASETS
from clbench.data.dataset import Dataset
from clbench.data.images import Indices, Pixels
from clbench.data.splits import ArraySplit

BRIGHTEST = 16


def bundled_digits() -> Dataset:
    info = DATASETS["digits"]
    # The library's own file dates the cache, so a warm start need not import it.
    library = find_spec("sklearn")
    assert library is not None
    split = ArraySplit(Path(str(library.origin)), _read, info.train_count + info.test_count)
    return Dataset(info.name, "bundled with scikit-learn", tuple("0123456789"), {"train": split})


def _read(_: Path) -> tuple[Pixels, Indices]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    grey = np.round(digits.images * (255 / BRIGHTEST)).astype(np.uint8)
    return np.repeat(grey[..., None], 3, axis=-1), digits.target
