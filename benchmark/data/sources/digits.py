"""The 1,797 handwritten digits that come with scikit-learn."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from clbench.data.catalog import DATASETS
from clbench.data.dataset import Dataset
from clbench.data.images import Indices, Pixels
from clbench.data.splits import ArraySplit

BRIGHTEST = 16


def bundled_digits() -> Dataset:
    return _bundled("digits", _read)


def digits_in_domains() -> Dataset:
    """The smallest stream of domains, for `clbench check`."""
    return _bundled("digits-domains", _read_domains)


def _bundled(name: str, read: Callable[[Path], tuple[Pixels, Indices]]) -> Dataset:
    info = DATASETS[name]
    # The library's own file dates the cache, so a warm start need not import it.
    library = find_spec("sklearn")
    assert library is not None
    split = ArraySplit(
        Path(str(library.origin)), read, info.train_count + info.test_count, name.removeprefix("digits")
    )
    return Dataset(
        info.name,
        "bundled with scikit-learn",
        tuple("0123456789"[: info.classes]),
        {"train": split},
        domains=info.domains,
    )


def _read(_: Path) -> tuple[Pixels, Indices]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    grey = np.round(digits.images * (255 / BRIGHTEST)).astype(np.uint8)
    return np.repeat(grey[..., None], 3, axis=-1), digits.target


def _read_domains(file: Path) -> tuple[Pixels, Indices]:
    classes, (pixels, labels) = DATASETS["digits-domains"].classes, _read(file)
    pixels, labels = pixels[labels < classes], labels[labels < classes]
    domains = np.arange(len(labels)) * 3 // len(labels)
    looks = np.stack([pixels, 255 - pixels, np.rot90(pixels, axes=(1, 2))])
    return looks[domains, np.arange(len(labels))], domains * classes + labels
