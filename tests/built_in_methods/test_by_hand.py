"""Each method's loss or solution against its paper's formula, written out with NumPy, SciPy or scikit-learn.

ncm, ranpac, bic and linear-replay have such a test beside their others.
"""

from copy import deepcopy
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from scipy.special import log_softmax, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import cosine_similarity
from torch import nn

from clbench import Backbone, LinearHead
from clbench.methods.align import Alignment, align
from clbench.methods.ewc import EWC
from clbench.methods.gaussians import ClassGaussians
from support.runs import batch_of, open_task

EVEN = {"task_sizes": "2,2,2"}


def numbers(tensor):
    return tensor.detach().double().numpy()


def cross_entropy(logits, labels):
    return -log_softmax(logits, axis=1)[np.arange(len(labels)), np.asarray(labels)].mean()


def given_to_fit(run, index, module):
    """What the method would train on at this task. It stays untrained, in eval mode."""
    with patch(f"clbench.methods.{module}.fit") as fit:
        run.learn(index)
    task, loss, groups, *_ = fit.call_args.args
    task._context.closed = False
    batch, method = batch_of(task.select(np.arange(len(task)) % 3 == 0), 99), run.method.eval()
    rates = {id(parameter): group["lr"] for group in groups for parameter in group["params"]}

    def rates_of(part):
        return {rates.get(id(parameter)) for parameter in part.parameters()}

    return SimpleNamespace(task=task, batch=batch, method=method, loss=loss, rates_of=rates_of)


def shake(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.05 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize(
    ("name", "module", "settings", "first", "rates"),
    [
        ("slow-learner", "slow_learner", {"backbone_lr": 0.001, "head_lr": 0.02}, 4, (0.001, 0.02)),
        ("finetune", "finetune", {"lr": 0.02, "beta": 0.25}, 4, (0.005, 0.02)),
        ("finetune", "finetune", {"lr": 0.02, "logits": "seen"}, 0, (0.02, 0.02)),
        ("joint", "slow_learner", {"backbone_lr": 0.001, "head_lr": 0.02}, 0, (0.001, 0.02)),
        ("gdumb", "gdumb", {"backbone_lr": 0.001, "head_lr": 0.02}, 0, (0.001, 0.02)),
    ],
)
def test_plain_methods_take_cross_entropy_over_their_logits(lab, name, module, settings, first, rates):
    run = lab.start(name, **settings)
    for index in range(len(run.lessons)):
        fit = given_to_fit(run, index, module)
    shake(fit.method)
    logits = numbers(fit.method(fit.batch.images))
    expected = cross_entropy(logits[:, first:], fit.batch.labels - first)
    assert fit.loss(fit.batch).item() == pytest.approx(expected, rel=1e-5)
    assert (fit.rates_of(fit.method.backbone), fit.rates_of(fit.method.head)) == ({rates[0]}, {rates[1]})


def test_gdumb_trains_on_two_images_of_each_class_and_on_nothing_else(lab):
    fit = given_to_fit(lab.trained("gdumb", tasks=2, memory_size=12), 2, "gdumb")
    assert fit.task.labels.bincount().tolist() == [2] * 6


def test_scratch_smooths_its_labels(lab):
    fit = given_to_fit(lab.start("scratch"), 0, "scratch")
    shake(fit.method)
    smoothing = fit.method.config.label_smoothing
    targets = (1 - smoothing) * np.eye(6)[fit.batch.labels] + smoothing / 6
    expected = -(targets * log_softmax(numbers(fit.method(fit.batch.images)), axis=1)).sum(axis=1).mean()
    assert smoothing > 0
    assert fit.loss(fit.batch).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "classes"), [("continual", 6), ("warm-start", 6), ("retrain", 6), ("a-only", 4), ("b-only", 6)]
)
def test_a_strategy_takes_cross_entropy_over_all_its_classes_at_a_scaled_rate(lab, name, classes):
    run = lab.for_pretraining().start(name, base_lr=0.64)
    fit = given_to_fit(run, 0, "strategies")
    shake(fit.method)
    logits = numbers(fit.method(fit.batch.images))
    assert logits.shape[1] == classes
    assert fit.loss(fit.batch).item() == pytest.approx(cross_entropy(logits, fit.batch.labels), rel=1e-5)
    assert fit.rates_of(fit.method) == {0.64 * 8 / 256}


def test_ewcs_penalty_after_two_tasks(lab):
    run = lab.start("ewc", overrides=EVEN, fisher_decay=0.5, strength=3000)
    layer = nn.Linear(768, 5, bias=False)
    run.method = ewc = EWC(Backbone(nn.Sequential(nn.Flatten(), layer), 5), run.job.spec.config)
    fishers = []
    for index in range(2):
        run.learn(index)
        task = open_task(run, index)
        inputs = numbers(task.map(lambda batch: batch.images.flatten(1)))
        rows, bias = numbers(ewc.head.weight), numbers(ewc.head.bias)
        chances = softmax(inputs @ numbers(layer.weight).T @ rows.T + bias, axis=1)
        errors = (chances - np.eye(2)[task.labels - 2 * index]) @ rows
        fishers.append((errors**2).T @ inputs**2 / len(task))

    anchor, after_two, fit = numbers(layer.weight), ewc.fisher, given_to_fit(run, 2, "ewc")
    ewc.fisher = after_two
    shake(layer)
    penalty = 3000 / 2 * ((0.5 * fishers[0] + fishers[1]) * (numbers(layer.weight) - anchor) ** 2).sum()
    plain = cross_entropy(numbers(ewc(fit.batch.images))[:, 4:], fit.batch.labels - 4)
    assert penalty > 0.1 * plain
    assert fit.loss(fit.batch).item() == pytest.approx(plain + penalty, rel=1e-4)


def test_lwf_distils_the_model_that_the_last_task_left(lab):
    run = lab.trained("lwf", tasks=2, distill_weight=0.7, temperature=3, head_lr=1)
    teacher, fit = deepcopy(run.method).eval(), given_to_fit(run, 2, "lwf")
    shake(fit.method)
    logits, targets = (numbers(model(fit.batch.images)) for model in (fit.method, teacher))
    distilled = -(softmax(targets / 3, axis=1) * log_softmax(logits[:, :4] / 3, axis=1)).sum(axis=1).mean()
    expected = cross_entropy(logits[:, 4:], fit.batch.labels - 4) + 0.7 * distilled
    assert fit.loss(fit.batch).item() == pytest.approx(expected, rel=1e-5)


def test_replay_weighs_new_and_replayed_images_alike(lab):
    fit = given_to_fit(lab.trained("replay", tasks=2, replay_ratio=2), 2, "replay")
    parts = fit.batch, fit.method.memory.sample(fit.batch, 2 * len(fit.batch), "labels")
    logits = numbers(fit.method(torch.cat([part.images for part in parts])))
    expected = cross_entropy(logits, torch.cat([part.labels for part in parts]))
    assert fit.loss(fit.batch).item() == pytest.approx(expected, rel=1e-5)


def test_derpp_adds_stored_logits_and_stored_labels_from_two_draws(lab):
    fit = given_to_fit(lab.trained("derpp", tasks=2, logit_weight=0.3, label_weight=0.7), 2, "derpp")
    shake(fit.method)
    dark, labelled = (
        fit.method.memory.sample(fit.batch, len(fit.batch), use) for use in ("logits", "labels")
    )
    of_new, of_dark, of_labelled = (numbers(fit.method(part.images)) for part in (fit.batch, dark, labelled))
    gaps = [
        now[: len(then)] - numbers(then) for now, then in zip(of_dark, dark.extras["logits"], strict=True)
    ]
    expected = (
        cross_entropy(of_new, fit.batch.labels)
        + 0.3 * np.mean(np.concatenate(gaps) ** 2)
        + 0.7 * cross_entropy(of_labelled, labelled.labels)
    )
    assert fit.loss(fit.batch).item() == pytest.approx(expected, rel=1e-5)


def test_l2p_is_timms_own_pass_with_the_nearest_prompts_in_front(lab):
    fit = given_to_fit(lab.start("l2p", backbone="tiny-vit", top_k=2, pull_weight=0.3), 0, "prompting")
    method, images = fit.method, fit.batch.images
    nn.init.normal_(method.keys), nn.init.normal_(method.prompts), shake(method.head)
    cosines = cosine_similarity(numbers(method.backbone(images)), numbers(method.keys))
    prompts = method.prompts[np.argsort(-cosines)[:, :2]].flatten(1, 2)
    with method.vit.norm_pre.register_forward_hook(lambda _, __, tokens: torch.cat([prompts, tokens], dim=1)):
        features = method.vit.forward_features(images)[:, : prompts.shape[1]].mean(dim=1)
    pull = np.sort(cosines)[:, -2:].sum(axis=1).mean()
    expected = cross_entropy(numbers(method.head(features)), fit.batch.labels) - 0.3 * pull
    assert fit.loss(fit.batch).item() == pytest.approx(expected, rel=1e-5)


def test_dualprompt_is_timms_own_pass_with_prefixes_in_five_blocks(lab):
    fit = given_to_fit(lab.trained("dualprompt", 2, backbone="tiny-vit", pull_weight=0.3), 2, "prompting")
    method, images = fit.method, fit.batch.images
    nn.init.normal_(method.general), nn.init.normal_(method.expert), shake(method.head)
    pull = cosine_similarity(numbers(method.backbone(images)), numbers(method.key)).mean()
    prefixes, attend = iter([*method.general, *method.expert[0]]), nn.functional.scaled_dot_product_attention

    def with_prefix(queries, keys, values, **_):
        extra = next(prefixes).unflatten(-1, (keys.shape[1], -1)).transpose(1, 2).expand(len(keys), *[-1] * 4)
        return attend(queries, torch.cat([extra[:, 0], keys], 2), torch.cat([extra[:, 1], values], 2))

    with patch("torch.nn.functional.scaled_dot_product_attention", with_prefix):
        logits = numbers(method.head(method.backbone(images)))
    expected = cross_entropy(logits[:, 4:], fit.batch.labels - 4) - 0.3 * pull
    assert fit.loss(fit.batch).item() == pytest.approx(expected, rel=1e-5)


def test_linear_converges_to_scikit_learns_logistic_regression(lab):
    settings = {"views": 0, "epochs": 150, "batch_size": 30, "lr": 0.2, "momentum": 0.8, "weight_decay": 0.1}
    run = lab.trained("linear", 1, decay_norms_and_biases=True, **settings)
    features, labels = map(numbers, open_task(run, 0).features())
    # As a column of ones, the bias decays like the weights.
    inputs = np.column_stack([features, np.ones(30)])
    expected = LogisticRegression(C=1 / (0.1 * 30), fit_intercept=False, tol=1e-8).fit(inputs, labels).coef_
    np.testing.assert_allclose(
        np.column_stack([*map(numbers, run.method.head.as_linear())]), expected, atol=1e-3
    )


def test_slcas_alignment_takes_the_step_of_its_normalised_logits():
    """Classes without spread, in one batch: the samples are the shrunken means."""
    generator = torch.Generator().manual_seed(0)
    means, weight = torch.randn(2, 4, 3, generator=generator)
    head, gaussians = LinearHead(3), ClassGaussians(3, diagonal=False, jitter=0)
    head.assign(weight, torch.zeros(4), [2, 2])
    gaussians.extend(list(means[:, None]))
    settings = Alignment(epochs=1, samples=1, lr=0.01, momentum=0, weight_decay=0, tau=0.5, mean_shrink=0.2)
    with patch("torch.randperm", lambda count, **_: torch.arange(count)):
        align(head, gaussians, settings, generator)

    inputs = np.column_stack([numbers(means) * [[0.9], [0.9], [1], [1]], np.ones(4)])
    rows = np.column_stack([numbers(weight), np.zeros(4)])

    def loss(rows, label):
        logits = rows @ inputs[label]
        return -log_softmax(logits / (0.5 * np.linalg.norm(logits.reshape(2, 2), axis=1).mean()))[label]

    for label in range(4):
        nudges = 1e-6 * np.eye(16).reshape(16, 4, 4)
        gradient = [(loss(rows + nudge, label) - loss(rows - nudge, label)) / 2e-6 for nudge in nudges]
        rows = rows - 0.01 * np.reshape(gradient, (4, 4))
    np.testing.assert_allclose(np.column_stack([*map(numbers, head.as_linear())]), rows, atol=1e-5)
