"""SLCA as it is usually written: float32, a DataLoader with per-image PIL transforms, dense Gaussians."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from alignment import dense_alignment
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from workload import seconds_of

from clbench.cores import usable_cores
from clbench.data.images import ImageSet
from clbench.runner.job import Job


class _Images(Dataset[tuple[Tensor, int]]):
    def __init__(
        self, images: ImageSet, labels: list[int], transform: Callable[[Image.Image], Tensor]
    ) -> None:
        self.images, self.labels, self.transform = images, labels, transform

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.images.read([index])[0])), self.labels[index]


class PlainLoop:
    """Its loader's time is within each phase, because workers overlap it on a GPU."""

    def __init__(self, job: Job, device: torch.device) -> None:
        spec = job.spec
        self.job, self.device, self.config = job, device, spec.configuration.plain()
        self.backbone = spec.build(None)[0].backbone.to(device)
        self.backbone.freeze_batchnorm_statistics()
        self.heads = nn.ModuleList()
        self.means: list[Tensor] = []
        self.covariances: list[Tensor] = []
        pipeline, bicubic = spec.setup.pipeline, transforms.InterpolationMode.BICUBIC
        last = [transforms.ToTensor(), transforms.Normalize(pipeline.mean, pipeline.std)]
        crop = transforms.RandomResizedCrop(pipeline.size, (pipeline.min_crop_area, 1), interpolation=bicubic)
        resize = transforms.Resize(round(pipeline.size / pipeline.test_crop), bicubic)
        self.augmented = transforms.Compose([crop, transforms.RandomHorizontalFlip(), *last])
        self.plain = transforms.Compose([resize, transforms.CenterCrop(pipeline.size), *last])

    def run(self, folder: Path) -> dict[str, float]:
        phases: dict[str, float] = defaultdict(float)
        for classes in self.job.identity.split.tasks:
            work = {
                "training": partial(self._train, classes),
                "passes": partial(self._statistics, classes),
                "method": self._align,
                "evaluation": partial(self._features, self.job.stream.test, range(classes.stop)),
                "saving": partial(torch.save, [self.backbone.state_dict(), self.heads], folder / "plain.pt"),
            }
            for name, step in work.items():
                phases[name] += seconds_of(step, self.device)
        return phases

    def _loader(self, images: ImageSet, classes: range, *, training: bool) -> DataLoader[tuple[Tensor, int]]:
        split = self.job.identity.split
        images = images.of_classes(split.official(classes))
        data = _Images(
            images, split.arrival(images.labels).tolist(), self.augmented if training else self.plain
        )
        workers = 0 if self.device.type == "cpu" else min(8, usable_cores())
        return DataLoader(data, self.config["batch_size"], shuffle=training, num_workers=workers)

    def _train(self, classes: range) -> None:
        self.heads.append(nn.Linear(self.backbone.num_features, len(classes), device=self.device))
        groups = [
            {"params": self.backbone.parameters(), "lr": self.config["backbone_lr"]},
            {"params": self.heads[-1].parameters(), "lr": self.config["head_lr"]},
        ]
        optimizer = torch.optim.SGD(groups, momentum=0.9, weight_decay=5e-4)
        loader = self._loader(self.job.stream.train, classes, training=True)
        self.backbone.train()
        for _ in range(self.config["epochs"]):
            for images, labels in loader:
                logits = self.heads[-1](self.backbone(images.to(self.device)))
                loss = F.cross_entropy(logits, labels.to(self.device) - classes.start)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                loss.item()

    @torch.no_grad()
    def _features(self, images: ImageSet, classes: range) -> tuple[Tensor, Tensor]:
        self.backbone.eval()
        loader = self._loader(images, classes, training=False)
        features, labels = zip(*((self.backbone(x.to(self.device)), y) for x, y in loader), strict=True)
        return torch.cat(features), torch.cat(labels).to(self.device)

    def _statistics(self, classes: range) -> None:
        features, labels = self._features(self.job.stream.train, classes)
        jitter = 1e-4 * torch.eye(features.shape[1], device=self.device)
        for label in classes:
            self.means.append(features[labels == label].mean(dim=0))
            self.covariances.append(features[labels == label].T.cov() + jitter)

    def _align(self) -> None:
        if len(self.heads) > 1:
            dense_alignment(self.means, self.covariances)
