"""From a pretraining benchmark and some strategies to their graph of runs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from clbench.backbones.catalog import describe_backbone
from clbench.backbones.locate import locate_backbone
from clbench.errors import InputError
from clbench.files import file_digest, fingerprint
from clbench.plugins.loader import LoadedMethod, load_method
from clbench.protocol.access import StartsFrom
from clbench.protocol.settings import setting_fields
from clbench.results.store import RESULT_FILE, read_result
from clbench.runner.parents import BACKBONE_FILE, STATE_FILE, SuppliedParent
from clbench.runner.pretraining_setup import PretrainingSetup
from clbench.runner.pretraining_specs import ProbeSpec, StageSpec
from clbench.runner.spec import RunSpec

# They shape the networks that stage A hands on, so they are the only settings that reach it.
_OBJECTIVE_KEYS = ("objective", "ssl.")


def pretraining_specs(
    setup: PretrainingSetup,
    strategies: Sequence[tuple[LoadedMethod, Mapping[str, Any]]],
    seed: int,
    out: Path,
) -> list[RunSpec]:
    """Each stage is followed by its probes."""
    stages: list[StageSpec] = []
    first_stages: dict[str, StageSpec] = {}
    for method, settings in strategies:
        configuration, continues = (
            setup.configure(method, settings),
            method.cls.starts_from == StartsFrom.PARENT,
        )
        parent: RunSpec | SuppliedParent | None = setup.supplied_stage_a if continues else None
        if continues and not setup.stage_a_name:
            own = _stage_a(setup.by_stage[0], configuration.plain(), seed, out)
            own = replace(own, method=replace(own.method, given=method.given))
            parent = first_stages.setdefault(fingerprint(own.configuration.plain()), own)
        for budget in sorted(set(setup.stages.budgets)):
            previous = parent
            for of_stage in setup.by_stage:
                stages.append(StageSpec(of_stage, method, configuration, seed, out, previous, budget))
                previous = stages[-1] if continues else None
    prober = load_method(setup.stages.probe.method)
    return [spec for stage in [*first_stages.values(), *stages] for spec in (stage, *_probes(stage, prober))]


def _stage_a(setup: PretrainingSetup, follower: Mapping[str, Any], seed: int, out: Path) -> StageSpec:
    method = load_method(setup.stages.stage_a_method)
    keys = [key for key in setting_fields(method.cls.Config) if key.startswith(_OBJECTIVE_KEYS)]
    settings = {key: follower[key] for key in keys if key in follower}
    return StageSpec(setup, method, setup.configure(method, settings), seed, out)


def _probes(stage: StageSpec, method: LoadedMethod) -> list[ProbeSpec]:
    probing = stage.setup.stages.probe
    settings = {"epochs": probing.epochs} if probing.epochs else {}
    return [
        ProbeSpec(probe, method, probe.configure(method, settings), seed, stage.out, parent=stage)
        for probe in stage.setup.probes
        for seed in probe.benchmark.seeds
    ]


def find_stage_a(setup: PretrainingSetup, name: str, *, download: bool) -> SuppliedParent:
    """`name` is the folder of a stage A run, or anything that `--backbone` accepts."""
    folder = Path(name).expanduser()
    if (folder / RESULT_FILE).is_file():
        result = read_result(folder)
        is_first = result.stage_number == 1
        if not (is_first and all((folder / file).is_file() for file in (STATE_FILE, BACKBONE_FILE))):
            raise InputError(
                f"{folder} is not a finished stage A, with its .safetensors files. Give --stage-a "
                "such a run's folder, or weights alone as ARCHITECTURE=FILE."
            )
        found = result.architecture
        supplied = SuppliedParent(f"run {result.id}", file_digest(folder / STATE_FILE), folder)
    else:
        if describe_backbone(name).origin == "file" and "=" not in Path(name).name and folder.is_file():
            name = f"{setup.architecture}={name}"
        source = locate_backbone(name, download=download)
        found = source.architecture
        if source.weights and source.weights.blueprint.same_padding:
            raise InputError(
                f"{name} pads as TensorFlow does, which the probes of its successors would not. Give "
                "--stage-a PyTorch weights."
            )
        supplied = SuppliedParent(source.info.name, source.fingerprint, backbone=source)
    if found != setup.architecture:
        raise InputError(
            f"--stage-a is a {found}, and the benchmark trains a {setup.architecture}. "
            f"Add --backbone {found}.random."
        )
    return supplied
