import pytest
import torch
from torch import nn

from clbench import Backbone
from clbench.methods.ewc import EWC
from clbench.methods.losses import distillation
from support.runs import open_task, weights


def test_the_ewc_penalty_is_the_weighted_square_and_is_flat_at_the_anchor(lab):
    ewc = lab.trained("ewc", tasks=1).method
    parameters = list(ewc.backbone.parameters())
    penalty = ewc.penalty([parameter.detach().clone() for parameter in parameters])
    assert penalty == 0
    assert not any(gradient.any() for gradient in torch.autograd.grad(penalty, parameters))
    moved = ewc.penalty([parameter.detach() + 0.5 for parameter in parameters])
    assert moved.item() == pytest.approx(0.25 * ewc.fisher.sum().item(), rel=1e-4)


def test_the_fisher_of_a_linear_softmax_model_has_its_closed_form(lab):
    run = lab.start("ewc")
    run.method = ewc = EWC(
        Backbone(nn.Sequential(nn.Flatten(), nn.Linear(768, 3, bias=False)), 3), run.job.spec.config
    )
    ewc.head.assign(torch.eye(3), torch.zeros(3), [3])
    task = open_task(run, 0)
    inputs = task.map(lambda batch: batch.images.flatten(1))
    errors = ewc.backbone(inputs).softmax(dim=1) - nn.functional.one_hot(task.labels)
    torch.testing.assert_close(
        ewc.empirical_fisher(task).view(3, 768), errors.square().T @ inputs.square() / 30
    )


def test_the_fisher_does_not_depend_on_the_batch_size(lab):
    fishers = []
    for batch_size in (2, 16):
        run = lab.start("ewc", batch_size=batch_size)
        run.method.head.assign(torch.eye(3, run.method.backbone.num_features), torch.zeros(3), [3])
        fishers.append(run.method.empirical_fisher(open_task(run, 0)))
    assert torch.equal(*fishers)
    assert fishers[0].any()


def test_distilling_oneself_gives_the_entropy_and_no_gradient():
    logits = torch.tensor([[1.0, -2, 0.5, 9], [0, 3, 1, -9]], requires_grad=True)
    teacher = logits.detach()[:, :3]
    loss = distillation(logits, teacher, 2)
    torch.testing.assert_close(loss, torch.distributions.Categorical(logits=teacher / 2).entropy().mean())
    torch.testing.assert_close(torch.autograd.grad(loss, logits)[0], torch.zeros(2, 4))


@pytest.mark.parametrize(("method", "weight"), [("ewc", "strength"), ("lwf", "distill_weight")])
def test_without_its_penalty_a_method_is_the_slow_learner(method, weight, lab):
    off, on = (lab.trained(method, **{weight: value}).method.backbone for value in (0, 3))
    assert weights(off) == weights(lab.trained("slow-learner").method.backbone) != weights(on)
