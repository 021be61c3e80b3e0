from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from clbench import Memory
from clbench.methods.derpp import squared_errors
from clbench.methods.rehearsal import rank_in_class, rebalance
from support.runs import batch_of, held_out_inputs, open_task, weights, write

PLAIN = """
    from torch.nn import functional as F
    from clbench import fit
    from clbench.methods.slow_learner import SlowLearner

    class Plain(SlowLearner):
        def learn(self, task):
            self.head.grow(len(task.classes), train_old=True)
            fit(task, lambda b: F.cross_entropy(self(b.images), b.labels), self.parameter_groups())
"""


def test_without_memory_replay_is_fine_tuning_with_the_same_loss(lab):
    empty, plain = (
        lab.trained("replay", memory_size=0).method,
        lab.trained(write(lab.folder / "plain.py", PLAIN)).method,
    )
    assert (weights(empty.backbone), weights(empty.head)) == (weights(plain.backbone), weights(plain.head))


def test_derpp_without_its_weights_has_the_plain_gradient(lab):
    run = lab.trained("derpp", logit_weight=0, label_weight=0)
    method, batch = run.method, batch_of(open_task(run, 2))
    trained = [*method.backbone.parameters(), *method.head.parameters()]
    ours = torch.autograd.grad(method.loss(batch), trained)
    plain = torch.autograd.grad(F.cross_entropy(method(batch.images), batch.labels), trained)
    torch.testing.assert_close(ours, plain)


def test_derpps_stored_logits_never_change(lab):
    def stored(tasks):
        slots = lab.trained("derpp", tasks=tasks).method.memory.get_extra_state()["slots"]
        return [slot["extras"]["logits"].tolist() for slot in slots]

    first, last = stored(1), stored(3)
    assert last[: len(first)] == first
    assert Counter(map(len, last)) == {6: 120}, "later classes have logits from the start"


def test_derpp_compares_only_the_logits_that_were_stored():
    logits = torch.tensor([[1.0, 50, 50], [2, 3, 50]])
    assert squared_errors(logits, [torch.zeros(1), torch.zeros(2)]).tolist() == [1, 4, 9]


@given(st.lists(st.integers(0, 4)))
def test_rank_in_class(labels):
    expected = [labels[:place].count(label) for place, label in enumerate(labels)]
    assert rank_in_class(torch.tensor(labels, dtype=torch.int64)).tolist() == expected


@pytest.mark.parametrize("capacity", [0, 4, 13, 29, 100])
def test_a_balanced_memory_is_full_and_even(capacity, lab):
    run, memory = lab.start("gdumb"), Memory(capacity)
    for index, classes in enumerate(run.job.identity.split.tasks):
        rebalance(memory, open_task(run, index))
        counts = memory.labels.bincount(minlength=classes.stop)
        assert counts.sum() == min(capacity, 10 * classes.stop)
        assert counts.max() - counts.min() <= 1


def test_gdumb_depends_on_its_memory_and_not_on_its_history(lab):
    run = lab.trained("gdumb", tasks=2, memory_size=12)
    with torch.no_grad():
        for parameter in [*run.method.backbone.parameters(), *run.method.head.parameters()]:
            parameter.add_(1)
    run.learn(2)
    assert weights(run.method) == weights(lab.trained("gdumb", memory_size=12).method)


@pytest.fixture
def bic_at_last_task(lab):
    run = lab.trained("bic", tasks=2, memory_size=12)
    run.method.head.grow(2, train_old=True)
    return run, open_task(run, 2).with_memory(run.method.memory)


def test_bic_weighs_distillation_by_the_share_of_old_classes(bic_at_last_task):
    run, both = bic_at_last_task
    batch = batch_of(both)
    logits = run.method(batch.images)
    # A teacher that is undecided among the 4 old classes of 6.
    loss = run.method.distilled_loss(lambda images: torch.zeros(len(images), 4), batch)
    distilled = -(logits[:, :4] / 2).log_softmax(dim=1).mean()
    torch.testing.assert_close(loss, F.cross_entropy(logits, batch.labels) / 3 + 2 / 3 * distilled)


def test_bic_holds_out_one_image_of_each_class_when_a_tenth_is_none(bic_at_last_task):
    run, both = bic_at_last_task
    assert both.labels[run.method.hold_out(both)].sort().values.tolist() == [0, 1, 2, 3, 4, 5]


def test_bic_never_trains_on_what_it_holds_out(lab, monkeypatch):
    run, used = lab.trained("bic", tasks=2, memory_size=12), []

    def record(task, *_):
        used.append({image.numpy().tobytes() for image in task.map(lambda batch: batch.images, batch_size=1)})

    monkeypatch.setattr("clbench.methods.bic.fit", record)
    monkeypatch.setattr(run.method, "correct_bias", record)
    run.learn(2)
    trained, held_out = used
    assert (len(trained), len(held_out), len(trained | held_out)) == (26, 6, 32)


def test_bics_correction_undoes_a_bias_and_leaves_old_logits_alone(bic_at_last_task):
    run, both = bic_at_last_task
    with torch.no_grad():
        run.method.head.bias[4:] += 5
    before = run.method.eval()(held_out_inputs(run))
    run.method.correct_bias(both.select(run.method.hold_out(both)))
    after = run.method(held_out_inputs(run))
    assert torch.equal(after[:, :4], before[:, :4])
    assert before.softmax(1)[:, 4:].sum(1).mean() > 0.9
    assert after.softmax(1)[:, 4:].sum(1).mean().item() == pytest.approx(1 / 3, abs=0.1)
