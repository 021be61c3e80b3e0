"""`clbench.check_data` and `clbench.fetch_data`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from clbench.backbones.locate import locate_backbone
from clbench.data.classes import some_of
from clbench.data.locate import locate_dataset
from clbench.errors import InputError, MissingError
from clbench.progress import show_messages
from clbench.protocol.benchmark import Benchmark
from clbench.runner.request import RunRequest
from clbench.runner.resolve import setups_of
from clbench.runner.setup import Setup, with_probes


@dataclass(frozen=True)
class Resource:
    kind: Literal["data", "weights"]
    name: str
    state: Literal["ready", "custom", "missing", "broken"]
    """`custom` data works, but is not the canonical copy, so its runs are marked custom."""
    detail: str
    """Where it is, or what is wrong and how to mend it."""

    @property
    def usable(self) -> bool:
        return self.state in ("ready", "custom")


def check_data(
    *,
    suite: str | None = None,
    benchmark: str | Path | Benchmark | None = None,
    data: str | Path | None = None,
    backbone: str | Path | None = None,
    data_root: str | Path | None = None,
) -> list[Resource]:
    """Find and read the data and weights that a run would need, without using the network."""
    return _survey(RunRequest.among(locals() | {"tasks": 1 if data else None}), download=False)


def fetch_data(
    *,
    suite: str | None = None,
    benchmark: str | Path | Benchmark | None = None,
    backbone: str | Path | None = None,
    data_root: str | Path | None = None,
    allow_custom: bool = False,
) -> list[Resource]:
    """Download and decode all that a run would need, so that the run itself needs no network.

    With `allow_custom`, a failed download may fall back on a copy with another split, whose runs are custom.
    """
    return _survey(RunRequest.among(locals()), download=True, allow_custom=allow_custom)


def _survey(request: RunRequest, *, download: bool, allow_custom: bool = False) -> list[Resource]:
    show_messages()
    found: dict[tuple[str, str], Resource] = {}
    for setup in with_probes(setups_of(request)):
        if ("weights", setup.backbone_name) not in found or found["weights", setup.backbone_name].usable:
            found["weights", setup.backbone_name] = _weights(setup, download)
        found["data", setup.benchmark.dataset] = _data(setup, request.data_folder, download, allow_custom)
    return list(found.values())


def _weights(setup: Setup, download: bool) -> Resource:
    name = setup.backbone_info.name
    try:
        setup.located_backbone = locate_backbone(setup.backbone_name, download=download)
        setup.backbone.build(setup.pipeline.size, pretrained=True)
    except InputError as error:
        return Resource(
            "weights", name, "missing" if isinstance(error, MissingError) else "broken", str(error)
        )
    return Resource("weights", name, "ready", setup.backbone.location)


def _data(setup: Setup, root: Path, download: bool, allow_custom: bool) -> Resource:
    name = setup.benchmark.dataset
    try:
        setup.located_data = dataset = locate_dataset(
            name, root, download=download, allow_custom=allow_custom
        )
        deviations = list(dataset.deviations())
        detail = f"{dataset.location}; {len(dataset.class_names)} classes"
        # Decoding finds corrupt images now, and leaves the cache warm. It needs the input size.
        if setup.located_backbone or setup.benchmark.input.image_size:
            detail += ", {:,} training and {:,} test images used".format(*map(len, setup.images))
        if dataset.is_own:
            detail += f" ({some_of(dataset.class_names)})"
        elif "data" in setup.overrides:
            deviations.append(setup.overrides["data"])
    except InputError as error:
        return Resource("data", name, "missing" if isinstance(error, MissingError) else "broken", str(error))
    return Resource("data", name, "custom" if deviations else "ready", " ".join([f"{detail}.", *deviations]))
