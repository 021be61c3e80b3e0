"""Finds the images of a benchmark, and checks that they suit its scenario."""

from pathlib import Path

from clbench.data.classes import some_of
from clbench.data.dataset import Dataset
from clbench.data.joined import JoinedDataset, Part
from clbench.data.locate import locate_dataset
from clbench.errors import InputError, MissingError
from clbench.protocol.benchmark import Benchmark
from clbench.protocol.scenarios.base import SCENARIOS


def locate_data(benchmark: Benchmark, root: Path, *, download: bool, allow_custom: bool = False) -> Dataset:
    by_domain = SCENARIOS[benchmark.scenario].by_domain
    found, missing = {}, []
    for name in benchmark.datasets:
        try:
            found[name] = locate_dataset(
                name, root, download=download, allow_custom=allow_custom, by_domain=by_domain
            )
        except MissingError as error:
            missing.append(str(error))
    if missing:
        raise MissingError("\n".join(missing))
    if benchmark.sequence:
        return JoinedDataset.of(
            [
                Part(found[stage.dataset], stage.classes, stage.train_per_class, stage.test_per_class)
                for stage in benchmark.sequence
            ]
        )
    return found[benchmark.dataset]


def require_suitable(dataset: Dataset, benchmark: Benchmark) -> None:
    by_domain, domains = SCENARIOS[benchmark.scenario].by_domain, dataset.domains
    if domains and not by_domain:
        raise InputError(
            f'{dataset.name} has domains. Give {benchmark.name} scenario = "domain-incremental".'
        )
    if by_domain and not domains:
        raise InputError(
            f"{benchmark.name} is domain-incremental, but {dataset.name} has no domains. Try pacs."
        )
    if by_domain and benchmark.tasks != len(domains):
        raise InputError(
            f"Each domain is one task, and {dataset.name} has {len(domains)}: {some_of(domains)}. "
            f"Leave tasks at {len(domains)}."
        )
