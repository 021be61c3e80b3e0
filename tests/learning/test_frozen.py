import pytest
import torch

from clbench import Frozen, read_predictions
from clbench.runner.evaluate import logits_for
from support.runs import held_out_inputs, open_task, write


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


def test_the_cache_is_swept_once_for_a_set_of_images_and_not_for_each_class(lab, monkeypatch):
    swept = []
    monkeypatch.setattr("clbench.learning.frozen.remove_leftovers", lambda folder, **_: swept.append(folder))
    _, labels = open_task(lab.start("ncm"), 0).features()
    (folder,) = swept
    assert len(list(folder.iterdir())) == len(labels.unique()) > 1


def test_a_cache_folder_that_cannot_be_listed_fails_no_run(lab):
    run = lab.start("ncm")
    run.features.folder = lab.folder / ("too long a name" * 30)
    features, _ = open_task(run, 0).features()
    assert torch.equal(features, open_task(lab.start("ncm"), 0).features()[0])


def test_a_truncated_file_is_computed_again(lab):
    first = lab.trained("ncm").method.head.means
    for path in (lab.folder / "features").rglob("*.safetensors"):
        path.write_bytes(path.read_bytes()[:-9])
    assert torch.equal(lab.trained("ncm").method.head.means, first)


def test_one_pass_serves_every_frozen_method_and_seed(lab, embedded, monkeypatch):
    monkeypatch.setenv("CLBENCH_CACHE", str(lab.folder / "cache"))
    settings = {"views": 0, "adapter_width": 0}
    report = lab.run("ncm,linear,linear-replay,ranpac", backbone="tiny-vit", settings=settings)
    lab.run("ncm", backbone="tiny-vit", overrides={"class_order": "6,3,1,7,0,4"})
    assert not report.failed
    # The check of batch independence embeds 16 images in each run.
    assert sum(embedded) == 60 + 30 + 5 * 16


def test_a_kill_loses_at_most_a_class(lab, embedded, monkeypatch):
    call = Frozen.__call__

    def killed_in_the_third_class(self, images):
        if len(embedded) == 2:
            raise KeyboardInterrupt
        return call(self, images)

    with monkeypatch.context() as patch:
        patch.setattr(Frozen, "__call__", killed_in_the_third_class)
        with pytest.raises(KeyboardInterrupt):
            lab.trained("ncm")
    lab.trained("ncm")
    assert sum(embedded) == 60


ADAPTED = """
    import torch
    from torch import nn

    from clbench import Frozen
    from clbench.methods.slow_learner import SlowLearner

    class Calling(nn.Module):
        def __init__(self, inner, after):
            super().__init__()
            self.inner, self.after = inner, [after]

        def forward(self, tokens):
            return self.after[0](self.inner(tokens))

    class WithAdapter(Frozen):
        def __call__(self, images):
            return self.after(super().__call__(images))

    class Adapted(SlowLearner):
        def __init__(self, backbone, config):
            super().__init__(backbone, config)
            self.adapter = nn.Linear(32, 32)
            net, block, forward = backbone.net, backbone.net.blocks[2], backbone.net.blocks[2].forward
            {attach}

        def adapted(self, tokens):
            return tokens + self.adapter(tokens)

        def hook(self, module, inputs, output):
            return self.adapted(output)

        def parameter_groups(self):
            return [*super().parameter_groups(), dict(params=self.adapter.parameters(), lr=0.3)]

    class OwnEmbed(Adapted):
        def embed(self, images):
            return self.backbone(images)
"""
HOOK = "block.register_forward_hook(self.hook)"


@pytest.mark.parametrize(
    "attach",
    [
        HOOK,
        f"{HOOK}; self.embed = Frozen(backbone)",
        "block.register_forward_pre_hook(lambda _, inputs: self.adapted(*inputs))",
        "block.forward = lambda tokens: self.adapted(forward(tokens))",
        "pool = net.forward_head; net.forward_head = lambda tokens: self.adapted(pool(tokens))",
        "net.blocks[2] = Calling(block, self.adapted)",
        "net.blocks[2] = Calling(block, self.adapted); self.embed = Frozen(backbone)",
        "self.embed = WithAdapter(backbone); self.embed.after = self.adapted",
        "self.register_forward_hook(lambda _, __, logits: logits * self.adapter.bias.sum())",
    ],
)
def test_an_adapter_outside_the_backbone_is_never_scored_on_stale_features(lab, attach):
    plugin = write(lab.folder / "adapted.py", ADAPTED.format(attach=attach))
    run = lab.start(f"{plugin}:Adapted", backbone="tiny-vit", backbone_lr=0)
    run.learn(0)
    for _ in range(2):
        with torch.no_grad():
            run.method.adapter.bias += torch.linspace(0, 1, 32)
            fresh = run.method.eval()(held_out_inputs(run))
        torch.testing.assert_close(logits_for(run.context(0), run.stream.test), fresh)


def test_a_hooked_adapter_scores_the_same_with_and_without_its_own_embed(lab):
    plugin = write(lab.folder / "adapted.py", ADAPTED.format(attach=HOOK))
    methods = [f"{plugin}:{name}+align" for name in ("Adapted", "OwnEmbed")]
    report = lab.run(methods, backbone="tiny-vit", settings={"backbone_lr": 0})
    without, with_own = (read_predictions(folder)[1].tolist() for folder in report.folders)
    assert without == with_own


def test_a_forward_patched_into_a_library_class_is_not_cached(lab, monkeypatch):
    run = lab.trained("ncm", 1, backbone="tiny-vit")
    before, _ = open_task(run, 0).features()
    monkeypatch.setattr(type(run.method.backbone.net.blocks[0]), "forward", lambda _, tokens: tokens)
    assert not torch.allclose(open_task(run, 0).features()[0], before)
