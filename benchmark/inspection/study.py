"""Follows a method's features through its checkpoints (Zhang et al., Figures 4, 5, 7 and 8)."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from clbench.data.images import ImageSet
from clbench.inspection.representations import linear_cka, probe_accuracy
from clbench.learning.checkpoints import task_checkpoint
from clbench.learning.method_state import MethodState
from clbench.learning.passes import inference_batch_size
from clbench.learning.state import digest, load_tree
from clbench.learning.transforms import Transform
from clbench.progress import progress_bar
from clbench.results.analysis import Study, Trajectory
from clbench.results.metrics import pooled_curve
from clbench.results.store import read_result
from clbench.runner.loop import build_with_weights
from clbench.runner.setup import VALIDATION_SHARE
from clbench.runner.spec import RunSpec

Embed = Callable[[Tensor], Tensor]


def has_every_checkpoint(spec: RunSpec) -> bool:
    return all(task_checkpoint(spec.checkpoint_folder, stage).exists() for stage in range(len(spec.tasks)))


def study(joint: RunSpec, specs: Sequence[RunSpec], device: torch.device) -> Study:
    """All runs are finished, kept their checkpoints, and share a benchmark, backbone and seed."""
    setup, prober = joint.setup, _Prober(joint, device)
    pretrained = setup.backbone.build(setup.pipeline.size, pretrained=True).to(device).eval()
    pretrained_probe, pretrained_features = prober.measure(pretrained)
    *_, (joint_probe, joint_features) = (prober.measure(embed) for embed in _embeds(joint, device))

    def trajectory(spec: RunSpec, measures: Iterator[tuple[float, Tensor]]) -> Trajectory:
        rows = [
            (probe, linear_cka(features, pretrained_features), linear_cka(features, joint_features))
            for probe, features in measures
        ]
        result = read_result(spec.folder)
        probes, to_pretrained, to_joint = map(list, zip(*rows, strict=True))
        return Trajectory(
            method=spec.method.name,
            run_id=spec.id,
            accuracy=pooled_curve(result.accuracy, result.test_counts)[-len(rows) :],
            probe=probes,
            cka_to_pretrained=to_pretrained,
            cka_to_joint=to_joint,
        )

    return Study(
        benchmark=setup.benchmark.name,
        backbone=setup.backbone_info.name,
        seed=joint.seed,
        overrides=setup.overrides,
        pretrained_probe=pretrained_probe,
        joint=trajectory(joint, iter([(joint_probe, joint_features)])),
        methods=[trajectory(spec, map(prober.measure, _embeds(spec, device))) for spec in specs],
    )


def _embeds(spec: RunSpec, device: torch.device) -> Iterator[Embed]:
    """The method's `embed` after each task, on a copy rebuilt from that task's checkpoint."""
    stages = len(spec.tasks)
    with progress_bar(f"Probing {spec.method.name}", stages) as advance:
        for stage in range(stages):
            method, loaded = build_with_weights(spec)
            saved = load_tree(task_checkpoint(spec.checkpoint_folder, stage))["method"]
            MethodState(method.to(device), loaded).restore(saved, device)
            yield method.eval().embed
            advance(1)


class _Prober:
    """Probes on all classes of the benchmark, those still to come included."""

    def __init__(self, spec: RunSpec, device: torch.device) -> None:
        self._stream, self._transform = spec.stream, Transform(spec.setup.framed_pipeline, device)
        train, test, split = self._stream.train, self._stream.test, self._stream.split
        self._labels, self._test_labels = (
            torch.tensor(split.arrival(s.labels), device=device) for s in (train, test)
        )
        self._held_out = torch.tensor(
            np.isin(train.rows, train.split_off(VALIDATION_SHARE)[1].rows), device=device
        )
        self._known: dict[str, float] = {}

    def measure(self, embed: Embed) -> tuple[float, Tensor]:
        """The probe's accuracy, and the features of the test images."""
        test = self._features(embed, self._stream.test)
        # Frozen backbones, and a method with and without an add-on, give the same features again.
        key = digest(test)
        if key not in self._known:
            train = self._features(embed, self._stream.train)
            self._known[key] = probe_accuracy(train, self._labels, self._held_out, test, self._test_labels)
        return self._known[key], test

    @torch.no_grad()
    def _features(self, embed: Embed, images: ImageSet) -> Tensor:
        batches = images.batches(inference_batch_size(self._transform))
        return torch.cat([embed(self._transform.plain(batch)).flatten(1).float() for batch in batches])
