"""What clbench understood of a user's own images. `run` and `data check` both show it."""

import numpy as np

from clbench.data.classes import some_of
from clbench.data.dataset import TEST_FRACTION, Dataset, SplitName
from clbench.data.images import held_out
from clbench.runner.setup import Setup

MAX_ROWS = 30


def account_of(setup: Setup, rows: int | None = MAX_ROWS) -> str:
    """From the list of files alone, so that a dry run shows it too. `rows` keeps the smallest classes."""
    dataset, order = setup.dataset, setup.benchmark.class_order
    names, given = dataset.label_names, _counts(dataset)
    used = {split: np.minimum(counts, setup.per_class(split) or counts) for split, counts in given.items()}
    labels = [
        label for label in (range(len(names)) if isinstance(order, str) else order) if label < len(names)
    ]
    shown = sorted(sorted(labels, key=used["train"].__getitem__)[:rows])
    train, test = (counts[labels].sum() for counts in used.values())
    domains = dataset.domains
    content = (
        f"{len(dataset.class_names):,} classes in {len(domains)} domains"
        if domains
        else f"{len(labels):,} classes"
    )
    lines = [
        f"Read {dataset.location}: {content}, {train:,} training and {test:,} test images.",
        "  Label  Training    Test  Class",
        *(f"  {at:>5}  {used['train'][at]:>8,}  {used['test'][at]:>6,}  {names[at]}" for at in shown),
    ]
    if len(shown) < len(labels):
        lines.append(f"  These are the {len(shown)} smallest classes. `clbench data check` shows all.")
    lines.append(
        f"The split comes from {dataset.split_source}."
        if dataset.split_source
        else "No test images were given, so a fifth of each class is held out for testing."
    )
    if domains:
        arrival = [domains[at] for at in setup.benchmark.domain_order or range(len(domains))]
        lines.append(f"The domains arrive in the order {some_of(arrival, MAX_ROWS)}.")
    if not isinstance(order, str):
        lines.append(f"The classes arrive in the order {some_of([names[at] for at in labels], MAX_ROWS)}.")
    if absent := sorted(set(range(len(names))) - set(labels)):
        lines.append(f"class_order leaves out {some_of([names[at] for at in absent])}.")
    if beyond := sum((given[split] - used[split])[labels].sum() for split in given):
        lines.append(f"The limit for each class leaves out {beyond:,} images.")
    return "\n".join(lines)


def _counts(dataset: Dataset) -> dict[SplitName, np.ndarray]:
    train, test = (
        np.bincount([label for _, label in dataset.files(split)], minlength=len(dataset.label_names))
        for split in ("train", "test")
    )
    if "test" not in dataset.splits:
        test = held_out(train, TEST_FRACTION)
        train = train - test
    return {"train": train, "test": test}
