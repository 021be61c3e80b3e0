"""Files that release 6ca44aa wrote. They must open in every later release, so never write them again.

`finished` holds slca, a plug-in and their reference, and `entries` the same runs, packed. `killed` is
derpp+align with memory_size=13, stopped in the middle of its second task.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import clbench
from support.runs import final_state

OPTIONS = {"benchmark": "tiny.toml", "seeds": 1993, "device": "cpu"}


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "6ca44aa", tmp_path / "copy"))


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    return whole == part


def test_results_open_whole():
    paths = list(Path("finished").rglob("result.json"))
    assert len(paths) == 3
    for path in paths:
        result, (labels, predictions) = clbench.read_result(path), clbench.read_predictions(path.parent)
        assert holds(result.model_dump(mode="json"), json.loads(path.read_text()))
        assert result.score == pytest.approx(100 * (predictions[-1] == labels).mean())


def test_finished_runs_are_not_run_again():
    before = {path: path.read_bytes() for path in Path("finished").rglob("result.json")}
    report = clbench.run("halved.py", out="finished", **OPTIONS)
    assert [run.state for run in report.plan.runs] == ["done"] * 2
    assert {path: path.read_bytes() for path in Path("finished").rglob("result.json")} == before


def test_they_stay_done_and_in_their_row_after_the_scratch_recipe_is_edited():
    recipe = Path("tiny.toml")
    recipe.write_text(recipe.read_text().replace("epochs = 8", "epochs = 1"))
    report = clbench.run("halved.py", out="finished", **OPTIONS | {"seeds": "1993,1996"})
    assert [run.state for run in report.plan.runs] == ["done", "to run", "to run"]
    (ranking,) = report.rankings
    assert {row.label: row.seeds for row in ranking.ranked} == {"halved": (1993, 1996)}
    assert ranking.reference.runs[0].config["epochs"] == 1


def test_a_plug_ins_run_that_may_rest_on_stale_features_is_superseded():
    path = next(Path("finished").glob("*/*/halved/*/result.json"))
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored | {"config": stored["config"] | {"backbone_lr": 0}}))
    assert clbench.read_result(path).known_fault == "it may have been scored on stale features"


def test_an_entry_verifies_and_is_ranked():
    (entry,) = clbench.verify("entries")
    assert (entry.problems, len(entry.results)) == ([], 3)
    assert set(clbench.leaderboard_frame("entries")["method"]) == {"slca [superseded]", "halved", "scratch"}


def test_a_run_killed_in_mid_task_continues():
    options = OPTIONS | {"settings": {"memory_size": 13}, "reference": False, "keep_checkpoints": True}
    resumed, unbroken = (clbench.run("derpp@1+align", out=out, **options) for out in ("killed", "unbroken"))
    assert resumed.plan.runs[0].state == "to resume"
    assert resumed.results[0].cost.repeated_steps == 1
    torch.testing.assert_close(final_state(resumed), final_state(unbroken), atol=2e-3, rtol=2e-3)
