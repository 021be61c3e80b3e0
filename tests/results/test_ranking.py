import json
import statistics

import pytest

from clbench.results.ranking import rank
from clbench.results.store import find_results
from support.runs import TINY_TOML, write


def labels(ranking):
    return sorted(entry.label for entry in ranking.entries)


def test_a_row_is_the_mean_over_seeds_relative_to_the_reference(lab):
    report = lab.run("slow-learner", seeds="1,2,3", reference=True)
    *runs, reference = report.results
    (entry,) = report.rankings[0].entries
    scores = [run.metrics.last_acc for run in runs]
    assert (reference.is_reference, reference.seed) == (True, 1993)
    assert entry.metric("last_acc") == pytest.approx((statistics.mean(scores), statistics.stdev(scores)))
    assert entry.relative == pytest.approx(statistics.mean(scores) / reference.metrics.last_acc - 1)


def test_the_denominator_cannot_be_gamed(lab):
    report = lab.run("scratch,finetune", settings={"epochs": 1, "batchnorm": "frozen"}, reference=True)
    lab.run("scratch", seeds=5)
    (ranking,) = rank(find_results([lab.out])[0])
    (reference,) = ranking.reference.runs
    assert reference == report.results[-1]
    assert (reference.config["epochs"], reference.config["batchnorm"]) == (8, "updating")
    assert "scratch (batchnorm=frozen, epochs=1)" in labels(ranking)


def test_references_on_the_benchmarks_seeds_are_averaged_and_none_is_then_lacking(lab):
    second = lab.run("scratch", seeds=1996).results[0]
    assert [run.method for run in lab.run("ncm", reference=True).results] == ["ncm"]
    report = lab.run("scratch")
    assert report.rankings[0].reference.accuracy == pytest.approx(
        (second.score + report.results[0].score) / 2
    )


def test_an_edited_scratch_recipe_gets_a_new_reference(lab):
    lab.run("ncm", reference=True)
    write(lab.benchmark, TINY_TOML.replace("epochs = 8", "epochs = 3"))
    (ranking,) = lab.run("ncm", reference=True).rankings
    assert [run.config["epochs"] for run in ranking.reference.runs] == [3]


def test_unlike_runs_never_share_a_ranking(lab):
    lab.run("ncm")
    lab.run("finetune", settings={"epochs": 1})
    lab.run("finetune")
    lab.run("ncm", limit=3)
    lab.run("ncm", overrides={"image_size": 8})
    lab.run("ncm", backbone="tiny-vit")
    rankings = rank(find_results([lab.out])[0])
    assert [(ranking.example.custom, labels(ranking)) for ranking in rankings] == [
        (False, ["finetune", "finetune (epochs=1)", "ncm"]),
        (False, ["ncm"]),
        (True, ["ncm"]),
        (True, ["ncm"]),
    ]


def test_unreadable_results_are_named_and_the_rest_are_read(lab):
    good = (lab.run("ncm").folders[0] / "result.json").read_text()
    write(lab.out / "copy" / "result.json", good)
    write(lab.out / "cut" / "result.json", good[:100])
    write(lab.out / "newer" / "result.json", json.dumps(json.loads(good) | {"schema_version": 99}))
    write(lab.out / "short" / "result.json", json.dumps(json.loads(good) | {"accuracy": [[50]]}))
    results, problems = find_results([lab.out])
    assert len(results) == 1
    for problem, cause in zip(problems, ["cannot be read", "Upgrade clbench", "accuracy row"], strict=True):
        assert cause in problem
