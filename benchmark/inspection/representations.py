"""Two measures of features: how linearly separable they are, and how alike two sets of them are."""

import torch
from torch import Tensor
from torch.nn import functional as F

PROBE_PENALTIES = (1.0, 1e-1, 1e-2, 1e-3, 1e-4)
PROBE_ITERATIONS = 100


def linear_cka(first: Tensor, second: Tensor) -> float:
    """Linear centred kernel alignment (Kornblith et al., 2019) of the same images, all in one batch."""
    x, y = (features.cpu().double() - features.cpu().double().mean(dim=0) for features in (first, second))
    scale = float((x.T @ x).norm() * (y.T @ y).norm())
    return float((y.T @ x).square().sum()) / scale if scale else 0.0


def logistic_regression(features: Tensor, labels: Tensor, classes: int, penalty: float) -> Tensor:
    """Minimise mean cross-entropy plus penalty / 2 times the squared weights. The last row is the bias."""
    solution = features.new_zeros(features.shape[1] + 1, classes, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [solution], max_iter=PROBE_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        value = (
            F.cross_entropy(_logits(features, solution), labels) + penalty / 2 * solution[:-1].square().sum()
        )
        value.backward()
        return value.detach()

    optimizer.step(objective)
    return solution.detach()


def probe_accuracy(
    train: Tensor, labels: Tensor, held_out: Tensor, test: Tensor, test_labels: Tensor
) -> float:
    """A linear probe on standardised features. The `held_out` mask of training rows picks its penalty."""
    mean, spread = train.mean(dim=0), train.std(dim=0, correction=0).clamp(min=1e-6)
    train, test, classes = (train - mean) / spread, (test - mean) / spread, int(labels.max()) + 1

    def validated(penalty: float) -> float:
        solution = logistic_regression(train[~held_out], labels[~held_out], classes, penalty)
        return _accuracy(_logits(train[held_out], solution), labels[held_out])

    penalty = max(PROBE_PENALTIES, key=validated) if held_out.any() else PROBE_PENALTIES[0]
    return _accuracy(_logits(test, logistic_regression(train, labels, classes, penalty)), test_labels)


def _logits(features: Tensor, solution: Tensor) -> Tensor:
    return torch.addmm(solution[-1], features, solution[:-1])


def _accuracy(logits: Tensor, labels: Tensor) -> float:
    return 100 * int((logits.argmax(dim=1) == labels).sum()) / len(labels)
