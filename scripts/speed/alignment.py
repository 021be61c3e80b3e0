"""Classifier alignment beside the dense method, which factorises each covariance in every epoch."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.distributions import MultivariateNormal
from torch.nn import functional as F
from workload import seconds_of

from clbench import LinearHead
from clbench.learning.state import state_bytes
from clbench.methods.align import Alignment, align
from clbench.methods.gaussians import ClassGaussians
from clbench.runner.device import choose_device

CLASSES, FEATURES, IMAGES, TASKS = 200, 768, 30, 10


def by_torch_distributions(mean: Tensor, covariance: Tensor, count: int) -> Tensor:
    """The usual way, and that of the SLCA authors' code."""
    return MultivariateNormal(mean, covariance).sample((count,))


def by_one_product(mean: Tensor, covariance: Tensor, count: int) -> Tensor:
    """The fastest way that still factorises."""
    noise = torch.randn(count, len(mean), device=mean.device)
    return torch.addmm(mean, noise, torch.linalg.cholesky(covariance).T)


def dense_alignment(
    means: Sequence[Tensor],
    covariances: Sequence[Tensor],
    sample: Callable[[Tensor, Tensor, int], Tensor] = by_torch_distributions,
) -> None:
    settings, device = Alignment(), means[0].device
    head = nn.Linear(len(means[0]), len(means), device=device)
    optimizer = torch.optim.SGD(head.parameters(), lr=settings.lr, momentum=0.9, weight_decay=5e-4)
    for _ in range(settings.epochs):
        pairs = zip(means, covariances, strict=True)
        features = torch.cat([sample(*pair, settings.samples) for pair in pairs])
        for rows in torch.randperm(len(features), device=device).split(settings.samples):
            logits = F.normalize(head(features[rows]), dim=1) / settings.tau
            optimizer.zero_grad()
            F.cross_entropy(logits, rows // settings.samples).backward()
            optimizer.step()


def measure(options: Namespace, _: Path) -> None:
    device, settings = choose_device(options.device), Alignment()
    features = list(
        torch.randn(CLASSES, IMAGES, FEATURES, generator=torch.Generator().manual_seed(0)).to(device)
    )
    gaussians = ClassGaussians(FEATURES, diagonal=False, jitter=settings.jitter).to(device)
    head = LinearHead(FEATURES).to(device)
    for _task in range(TASKS):
        head.grow(CLASSES // TASKS, train_old=True)
    gaussians.extend(features)
    means = [rows.mean(dim=0) for rows in features]
    covariances = [rows.T.cov() + settings.jitter * torch.eye(FEATURES, device=device) for rows in features]

    ours = seconds_of(partial(align, head, gaussians, settings, torch.Generator().manual_seed(0)), device)
    size, dense_size = state_bytes(gaussians), sum(tensor.nbytes for tensor in (*means, *covariances))
    print(f"Alignment of {CLASSES} classes, {FEATURES} features, {IMAGES} images each")
    print(f"clbench: {ours:.1f} s, and {size / 1e6:.0f} MB, {size / dense_size:.3f} of the dense state")
    for sample in [by_one_product] if options.skip_plain else [by_one_product, by_torch_distributions]:
        dense = seconds_of(partial(dense_alignment, means, covariances, sample), device)
        print(f"Dense, {sample.__name__.replace('_', ' ')}: {dense:.1f} s, {dense / ours:.1f} times as long")
