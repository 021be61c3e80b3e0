import pytest
import torch

from clbench import Frozen
from support.runs import open_task


@pytest.fixture
def embedded(monkeypatch):
    """How many images each call of a frozen backbone was given, the one that measures its cost aside."""
    counts, call = [], Frozen.__call__

    def counting(self, images):
        counts.extend([len(images)] * (len(images) > 1))
        return call(self, images)

    monkeypatch.setattr(Frozen, "__call__", counting)
    return counts


def test_another_class_order_embeds_nothing_and_is_charged_the_same(lab, embedded):
    first = lab.trained("ncm")
    assert sum(embedded) == 60
    second = lab.trained("ncm", overrides={"class_order": "6,3,1,7,0,4"})
    assert sum(embedded) == 60
    assert second.meter.counts.flops == first.meter.counts.flops > 0
    assert torch.equal(second.method.head.means, first.method.head.means.flip(0))


def test_other_weights_or_inputs_miss(lab):
    run = lab.start("ranpac")
    before, _ = open_task(run, 0).features()
    with torch.no_grad():
        next(run.method.backbone.parameters()).mul_(2)
    for changed in (run, lab.start("ncm", overrides={"test_crop": 0.5})):
        task = open_task(changed, 0)
        features, _ = task.features()
        torch.testing.assert_close(
            features, task.map(lambda batch, run=changed: run.method.embed(batch.images))
        )
        assert not torch.allclose(features, before)


def test_a_truncated_file_is_computed_again(lab):
    first = lab.trained("ncm").method.head.means
    for path in (lab.folder / "features").rglob("*.safetensors"):
        path.write_bytes(path.read_bytes()[:-9])
    assert torch.equal(lab.trained("ncm").method.head.means, first)
