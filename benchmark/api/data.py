"""`clbench.check_data` and `clbench.fetch_data`."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from clbench.backbones.locate import BackboneSource, locate_backbone
from clbench.backbones.store import weights_digest
from clbench.errors import InputError, MissingError
from clbench.inspection.contact_sheet import write_contact_sheet
from clbench.names import listed
from clbench.progress import show_messages
from clbench.protocol.benchmark import Benchmark
from clbench.runner.account import account_of
from clbench.runner.benchmark_data import locate_data, require_suitable
from clbench.runner.request import RunRequest
from clbench.runner.resolve import setups_of
from clbench.runner.setup import Setup, with_probes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Resource:
    kind: Literal["data", "weights"]
    name: str
    state: Literal["ready", "custom", "missing", "broken"]
    """`custom` data works, but is not the canonical copy, so its runs are marked custom."""
    detail: str
    """Where it is and, for own data, what was understood; or what is wrong and how to mend it."""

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
    sheet: str | Path | None = None,
    by_domain: bool = False,
) -> list[Resource]:
    """Find and read the data and weights that a run would need, without using the network.

    `sheet` names a PNG file, for a picture of each class's images as the network gets them.
    """
    request = RunRequest.among(locals() | {"tasks": 1 if data and not by_domain else None})
    if sheet is not None and Path(sheet).suffix.lower() != ".png":
        raise InputError(
            f"The contact sheet is a PNG file. Give --sheet a name that ends in .png, not {sheet}."
        )
    setups = with_probes(setups_of(request))
    found = _survey(setups, request.data_folder, download=False)
    if sheet is not None:
        usable = {resource.name for resource in found if resource.usable}
        ready = [setup for setup in setups if {setup.benchmark.dataset, setup.backbone_info.name} <= usable]
        if ready:
            write_contact_sheet(ready, Path(sheet).expanduser())
            log.info("Contact sheet: %s", sheet)
        else:
            log.warning("No contact sheet was written: it needs both the data and the backbone.")
    return found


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
    Given only a `backbone`, it fetches those weights.
    """
    request = RunRequest.among(locals())
    if backbone and not (suite or benchmark):
        show_messages()
        located = [locate_backbone(str(name), download=True) for name in listed(backbone)]
        for source in located:
            _require_intact(source)
        return [Resource("weights", source.info.name, "ready", source.location) for source in located]
    setups = with_probes(setups_of(request))
    return _survey(setups, request.data_folder, download=True, allow_custom=allow_custom)


def _survey(setups: list[Setup], root: Path, *, download: bool, allow_custom: bool = False) -> list[Resource]:
    show_messages()
    found: dict[tuple[str, str], Resource] = {}
    for setup in setups:
        if ("weights", setup.backbone_name) not in found or found["weights", setup.backbone_name].usable:
            found["weights", setup.backbone_name] = _weights(setup, download)
        found["data", setup.benchmark.dataset] = _data(setup, root, download, allow_custom)
    return list(found.values())


def _weights(setup: Setup, download: bool) -> Resource:
    name = setup.backbone_info.name
    try:
        setup.located_backbone = locate_backbone(setup.backbone_name, download=download)
        _require_intact(setup.backbone)
        setup.backbone.build(setup.pipeline.size, pretrained=True)
    except InputError as error:
        return Resource(
            "weights", name, "missing" if isinstance(error, MissingError) else "broken", str(error)
        )
    return Resource("weights", name, "ready", setup.backbone.location)


def _require_intact(source: BackboneSource) -> None:
    if source.weights:
        weights_digest(source.weights.path)


def _data(setup: Setup, root: Path, download: bool, allow_custom: bool) -> Resource:
    name = setup.benchmark.dataset
    try:
        dataset = locate_data(setup.benchmark, root, download=download, allow_custom=allow_custom)
        require_suitable(dataset, setup.benchmark)
        setup.located_data = dataset
        deviations = list(dataset.deviations())
        detail = f"{dataset.location}; {len(dataset.class_names)} classes"
        detail += f" in {len(dataset.domains)} domains" if dataset.domains else ""
        # Decoding finds corrupt images now, and leaves the cache warm. It needs the input size.
        if setup.located_backbone or setup.benchmark.input.image_size:
            detail += ", {:,} training and {:,} test images used".format(*map(len, setup.images))
        if dataset.is_own:
            return Resource("data", name, "ready", account_of(setup, rows=None))
        if "data" in setup.overrides:
            deviations.append(setup.overrides["data"])
    except InputError as error:
        return Resource("data", name, "missing" if isinstance(error, MissingError) else "broken", str(error))
    return Resource("data", name, "custom" if deviations else "ready", " ".join([f"{detail}.", *deviations]))
