"""Find a data set on this machine."""

from pathlib import Path

from clbench.data.dataset import Dataset
from clbench.data.parquet import ParquetSplit, read_columns, shards
from clbench.data.sources.digits import bundled_digits
from clbench.errors import MissingError


def locate_dataset(name: str, root: Path, *, download: bool) -> Dataset:
    if name == "digits":
        return bundled_digits()
    for folder in (root.resolve(), root.resolve() / name):
        files = list(folder.glob("*.parquet"))
        train, test = shards(files, ["train"]), shards(files, ["test"])
        if name == "cifar100" and train and test and (names := read_columns(train[0]).get("fine_label")):
            labels: dict[int | str, int] = {label: label for label in range(len(names))}
            return Dataset(
                name,
                f"Parquet files in {folder}",
                ["crab" if class_name == "cra" else class_name for class_name in names],
                {
                    "train": ParquetSplit(train, "img", "fine_label", labels),
                    "test": ParquetSplit(test, "img", "fine_label", labels),
                },
            )
    raise MissingError(f"No copy of {name} is under {root}. Point --data-root at one.")
