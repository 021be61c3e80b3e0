"""Files that release 38e84b5 wrote. They must open in every later release, so never write them again.

`models` holds saved models, `logits.json` their answers for four digits, and `entries` two of them, packed.
`killed` holds runs that were stopped in mid-task and in mid-sweep.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from sklearn.datasets import load_digits

import clbench
from clbench.learning.fit import Stepper
from support.datasets import write_class_folders
from support.runs import final_state

FOLDER = Path(__file__).parent / "38e84b5"
LOGITS = json.loads((FOLDER / "logits.json").read_text())
OPTIONS = {"benchmark": "even.toml", "seeds": 1993, "device": "cpu", "reference": False}


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "copy"))


def folder_of(name):
    (folder,) = Path("models").glob(name.replace("/", "/*/") + "/*")
    return folder


@pytest.mark.parametrize("name", LOGITS)
def test_a_model_gives_the_same_logits_and_learns_on(name):
    images = list((load_digits().images[:4] * 15).astype("uint8"))
    model = clbench.load(folder_of(name), device="cpu", trust_code=True)
    torch.testing.assert_close(model.logits(images), torch.tensor(LOGITS[name]), atol=1e-3, rtol=1e-3)
    data = write_class_folders("later", ["x", "y"], 5, size=20)
    report = clbench.run(continue_from=folder_of(name), data=data, device="cpu", trust_code=True)
    assert clbench.load(report.folders[0]).classes == [*model.classes, "x", "y"]


def test_the_results_open_and_finished_runs_stay_done():
    assert clbench.build_leaderboard(["models", "pretraining"], out="site").problems == []
    reports = [
        clbench.run("slca,gated.py+align", out="models", **OPTIONS),
        clbench.run("continual", benchmark="stages.toml", out="pretraining", device="cpu"),
    ]
    assert {run.state for report in reports for run in report.plan.runs} == {"done"}
    assert "slca [2 of 8 classes only]" in set(clbench.leaderboard_frame("models")["method"])


def test_the_entry_verifies():
    (entry,) = clbench.verify("entries")
    assert (entry.problems, len(entry.results)) == ([], 2)


def test_a_run_of_this_release_is_a_duplicate_of_theirs():
    clbench.run("slca", out="new", **OPTIONS)
    with pytest.raises(clbench.InputError, match="gated-entry already holds this run of slca"):
        clbench.submit("new", name="again", to="entries")


def test_a_run_whose_alignment_met_a_single_class_is_superseded():
    report = clbench.run("slca", out="models", **OPTIONS | {"benchmark": "tiny.toml"})
    assert {row.label: row.unranked_because for row in report.rankings[0].entries} == {
        "slca": "",
        "slca [superseded]": "its alignment failed on a task of one class",
    }


@pytest.mark.parametrize(
    ("method", "overrides"),
    [("slca", {}), ("gated.py+align", {}), ("finetune", {"validation_share": 0.2, "rates": [0.1, 0.001]})],
)
def test_a_killed_run_continues(method, overrides, monkeypatch):
    options = OPTIONS | {"overrides": overrides, "keep_checkpoints": True}
    unbroken = clbench.run(method, out="unbroken", **options)
    steps, step = [], Stepper.step
    monkeypatch.setattr(Stepper, "step", lambda *given, **named: steps.append(1) or step(*given, **named))
    resumed = clbench.run(method, out="killed", **options)
    assert resumed.plan.runs[0].state == "to resume"
    assert 0 < len(steps) < resumed.results[0].cost.steps == unbroken.results[0].cost.steps
    torch.testing.assert_close(final_state(resumed), final_state(unbroken), atol=2e-3, rtol=2e-3)
