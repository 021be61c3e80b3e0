"""The methods that read class names: against their authors' code, against open_clip, and as saved models."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import clbench
from clbench.backbones.vision_language import TextTower
from clbench.errors import InputError
from clbench.methods.rapf import fused
from clbench.methods.zero_shot import CLIP_TEMPLATES
from support import two_towers
from support.datasets import write_class_folders
from support.runs import held_out_inputs, open_task

open_clip = pytest.importorskip("open_clip")

THEIRS = json.loads(Path(__file__).with_name("agreement_with_text.json").read_text())
# Shares of the largest value, at three to ten times the largest difference measured on two CPUs.
TOLERANCES = {"rapf": 8e-6, "magmax": 3e-4, "mg-clip": 4e-5}
SMALL = {"tasks": 1, "seeds": 1993, "reference": False, "device": "cpu", "overrides": {"image_size": 16}}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "clip"
    return folder, two_towers.write_open_clip_folder(folder, "clip")


@torch.no_grad()
def logits_of(run):
    return run.method.eval()(held_out_inputs(run))


@pytest.mark.parametrize("case", two_towers.CASES)
def test_a_method_gives_the_numbers_of_its_authors_code(case, clip, lab):
    run = two_towers.start(case, lab, clip[0])
    for name, ours in two_towers.trace(run).items():
        theirs = np.array(THEIRS[case][name])
        allowed = TOLERANCES[two_towers.CASES[case][0]] * np.abs(theirs).max()
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=allowed, err_msg=name, strict=True)


def test_zero_shot_gives_open_clips_logits_and_reads_no_training_image(clip, lab):
    folder, model = clip
    run = lab.trained("zero-shot", backbone=str(folder), precision="fp32")
    names = open_task(run, 2).class_texts
    with torch.no_grad():
        texts = open_clip.build_zero_shot_classifier(model, open_clip.tokenize, names, CLIP_TEMPLATES)
        theirs = model.logit_scale.exp() * model.encode_image(held_out_inputs(run), normalize=True) @ texts
    torch.testing.assert_close(logits_of(run), theirs)
    assert run.meter.counts.train_images == run.meter.counts.inference_images == 0


def test_mg_clip_without_training_or_its_cosine_head_is_zero_shot(lab):
    settings = {"backbone": "tiny-clip", "templates": ("a {}.",)}
    plain = logits_of(lab.trained("zero-shot", **settings))
    found = logits_of(lab.trained("mg-clip", lr=0, cosine_weight=0, **settings))
    torch.testing.assert_close(found, F.log_softmax(plain.softmax(dim=1), dim=1))


def test_rapfs_fusion_keeps_all_at_an_offset_of_1_and_survives_no_change():
    before, after = torch.randn(2, 6, 6, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(fused(before, after, 1), after)
    torch.testing.assert_close(fused(before, before, 0.6), before)


@pytest.mark.parametrize("method", ["rapf", "magmax", "mg-clip"])
def test_a_saved_model_predicts_without_its_text_tower_and_continues_with_it(
    method, clip, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write_class_folders(tmp_path / "first", ["cat", "dog"], 5, 2)
    write_class_folders(tmp_path / "later", ["eel", "fox"], 6, 2)
    first = clbench.run(method, data="first", backbone=str(clip[0]), settings={"epochs": 1}, **SMALL).folders[
        0
    ]
    guessed = clbench.load(first).predict(sorted(Path("first/test").glob("*/*")))
    assert sorted(guessed) == sorted(["cat", "dog"][at] for at in clbench.read_predictions(first)[1][-1])
    with pytest.raises(InputError, match="text tower is in clip/"):
        clbench.run(continue_from=first, data="later")
    shutil.copytree(clip[0], "clip")
    report = clbench.run(continue_from=first, data="later")
    assert not report.failed, report.failed[0].error
    model = clbench.load(report.folders[0])
    assert sorted(model.classes) == ["cat", "dog", "eel", "fox"]
    assert len(model.method.head.texts.unique(dim=0)) == 4


def test_a_runs_cost_and_numbers_do_not_depend_on_the_cache_of_texts(lab, monkeypatch):
    monkeypatch.setenv("CLBENCH_CACHE", str(lab.folder / "cache"))
    cold = lab.trained("rapf", backbone="tiny-clip")
    monkeypatch.delattr(TextTower, "network")
    warm = lab.trained("rapf", backbone="tiny-clip")
    assert warm.meter.counts.flops == cold.meter.counts.flops > 0
    assert torch.equal(logits_of(warm), logits_of(cold))


def test_a_text_method_is_refused_without_a_text_tower_or_words(lab, tmp_path):
    with pytest.raises(InputError, match="zero-shot needs a text tower, and tiny-vit has none"):
        lab.run("zero-shot", backbone="tiny-vit")
    write_class_folders(tmp_path / "numbered", ["0", "1"], 5, 2)
    with pytest.raises(InputError, match="rapf needs the classes' names as words"):
        clbench.run("rapf", data=tmp_path / "numbered", backbone="tiny-clip", out=lab.out, **SMALL)
    with pytest.raises(InputError, match=r"each with \{\} where the class goes"):
        lab.run("zero-shot", backbone="tiny-clip", settings={"templates": "a photo"})
    assert not list(tmp_path.rglob("result.json"))


@pytest.mark.parametrize("method", ["rapf", "magmax"])
def test_later_tasks_can_have_other_epochs(method, lab):
    settings = {"backbone": "tiny-clip", "batch_size": 100, "epochs": 3}
    assert lab.trained(method, later__epochs=1, **settings).meter.counts.steps == 3 + 1 + 1
    assert lab.trained(method, later__epochs=0, **settings).meter.counts.steps == 3


def test_a_template_can_hold_a_comma_and_any_ranking_shows_the_gain_over_zero_shot(lab):
    (result,) = lab.run("zero-shot", backbone="tiny-clip", settings={"templates": '["a {}, b"]'}).results
    assert result.config["templates"] == ["a {}, b"]
    plain, means = lab.run("zero-shot,ncm", backbone="tiny-clip").results
    frame = clbench.leaderboard_frame(lab.out, table="tiny").set_index("Method")
    assert float(frame["vs. zero-shot"]["ncm"]) == pytest.approx(means.score - plain.score, abs=0.06)
