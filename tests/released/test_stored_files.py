"""Files that release 6ca44aa wrote. They must open in every later release, so never write them again.

`finished` holds slca, a plug-in and their reference, and `entries` the same runs, packed. `killed` is
derpp+align with memory_size=13, stopped in the middle of its second task.
"""

import json
import shutil
from pathlib import Path

import pytest

import clbench
from clbench.runner.run import Run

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


def test_a_run_of_an_earlier_version_that_was_killed_trains_on_as_the_present_one(monkeypatch):
    learnt, learn = [], Run.learn
    monkeypatch.setattr(Run, "learn", lambda run, index: learnt.append(index) or learn(run, index))
    report = clbench.run(
        "derpp+align",
        out="killed",
        settings={"memory_size": 13, "logit_weight": 0.1},
        reference=False,
        **OPTIONS,
    )
    assert (report.plan.runs[0].state, learnt) == ("to resume", [1, 2])
    assert "It began as version 1 of derpp, and trained on as version 2." in report.results[0].notes
