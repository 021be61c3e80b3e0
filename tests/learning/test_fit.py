import pytest
import torch
from torch import nn

from clbench import RunError, Training, fit
from clbench.learning.batch import batch_bounds
from clbench.learning.optimizers import rate_factor
from support.runs import open_task, weights


@pytest.mark.parametrize(
    ("recipe", "scheduler"),
    [
        (
            Training(schedule="step", step_at=0.9),
            lambda sgd: torch.optim.lr_scheduler.MultiStepLR(sgd, [18 * 3]),
        ),
        (Training(schedule="cosine"), lambda sgd: torch.optim.lr_scheduler.CosineAnnealingLR(sgd, 20 * 3)),
        (Training(warmup=0.1), lambda sgd: torch.optim.lr_scheduler.LinearLR(sgd, 1 / 6, total_iters=5)),
    ],
)
def test_schedules_are_torchs(recipe, scheduler):
    sgd = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=1)
    schedule = scheduler(sgd)
    for step in range(20 * 3):
        assert rate_factor(recipe, step, 3 * recipe.epochs, 3) == pytest.approx(schedule.get_last_lr()[0])
        sgd.step()
        schedule.step()


def test_the_epoch_cosine_is_torchs_stepped_once_an_epoch():
    sgd = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=1)
    schedule, recipe = torch.optim.lr_scheduler.CosineAnnealingLR(sgd, 20), Training(schedule="epoch-cosine")
    for epoch in range(20):
        rates = [rate_factor(recipe, 3 * epoch + step, 60, 3) for step in range(3)]
        assert rates == pytest.approx(3 * schedule.get_last_lr())
        sgd.step()
        schedule.step()


def test_fit_is_sgd_with_momentum_and_decay(lab):
    weight = nn.Parameter(torch.ones(()))
    recipe = Training(epochs=2, batch_size=100, momentum=0.5, weight_decay=0.1)
    fit(open_task(lab.start("finetune"), 0), lambda _: 2 * weight, [{"params": [weight], "lr": 0.1}], recipe)
    after_one = 1 - 0.1 * 2.1
    assert weight.item() == pytest.approx(after_one - 0.1 * (0.5 * 2.1 + 2 + 0.1 * after_one))


def test_each_epoch_shows_every_image_once_in_a_new_order(lab):
    task, seen, weight = open_task(lab.start("finetune"), 0), [], nn.Parameter(torch.ones(()))

    def loss(batch):
        seen.extend(batch.gathered_digests)
        return weight * 0

    fit(task, loss, [{"params": [weight], "lr": 0.1}])
    assert len(set(seen[:30])) == 30
    assert sorted(seen[:30]) == sorted(seen[30:])
    assert seen[:30] != seen[30:]


def test_a_lone_last_image_joins_the_batch_before():
    assert (batch_bounds(9, 4), batch_bounds(1, 4), batch_bounds(2, 1)) == (
        [(0, 4), (4, 9)],
        [(0, 1)],
        [(0, 1), (1, 2)],
    )


def test_a_rate_of_zero_freezes_the_backbone_and_saves_its_backward_pass(lab):
    frozen, trained = (
        lab.trained("slow-learner", backbone_lr=0, batchnorm="updating"),
        lab.trained("slow-learner"),
    )
    assert weights(frozen.method.backbone) == weights(lab.start("slow-learner").method.backbone)
    assert frozen.meter.counts.flops < 0.5 * trained.meter.counts.flops


@pytest.mark.parametrize(("batchnorm", "moves"), [("frozen", False), ("updating", True)])
def test_batchnorm_statistics_follow_the_recipe(batchnorm, moves, lab):
    before, after = (
        run.method.backbone for run in (lab.start("finetune"), lab.trained("finetune", batchnorm=batchnorm))
    )
    assert (
        any(not torch.equal(old, new) for old, new in zip(before.buffers(), after.buffers(), strict=True))
        == moves
    )


def test_a_non_finite_loss_stops_at_once(lab):
    weight, calls = nn.Parameter(torch.ones(())), []

    def loss(_):
        calls.append(1)
        return weight * (torch.inf if len(calls) == 3 else 1)

    with pytest.raises(RunError, match="not finite at step 3"):
        fit(open_task(lab.start("finetune"), 0), loss, [{"params": [weight], "lr": 0.1}])
    assert len(calls) == 3


def test_flops_are_those_of_the_closed_form(lab):
    run, layer = lab.start("finetune"), nn.Linear(3 * 16 * 16, 5, bias=False)
    fit(
        open_task(run, 0),
        lambda batch: layer(batch.images.flatten(1)).mean(),
        [{"params": layer.weight, "lr": 0.1}],
    )
    # Forward and weight gradient, at two operations for each weight, over 2 epochs of 30 images.
    assert run.meter.counts.flops == 2 * 2 * layer.weight.numel() * 60
    assert (run.meter.counts.train_images, run.meter.counts.steps) == (60, 8)


def test_attention_on_the_cpu_is_counted(lab):
    meter, tokens = lab.start("finetune").meter, torch.ones(2, 3, 10, 8)
    with meter.watching():
        nn.functional.scaled_dot_product_attention(tokens, tokens, tokens)
    assert meter.counts.flops == 2 * 2 * (2 * 3 * 10 * 10 * 8)


def test_a_linear_layer_that_stays_one_operation_is_counted(lab):
    meter, layer = lab.start("finetune").meter, nn.Linear(8, 5)
    with meter.watching(), torch.inference_mode():
        layer(torch.ones(2, 3, 8))
    assert meter.counts.flops == 2 * 6 * 8 * 5
