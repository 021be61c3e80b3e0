import numpy as np
import pytest
from scipy import stats

import clbench
from clbench.results.statistics import paired_gap, points_per_image, wilson
from clbench.results.store import read_answers
from support.runs import write

PLUGIN = """
from clbench.methods.slow_learner import SlowLearner

class Mine(SlowLearner):
    def learn(self, task):
        super().learn(task)
        if task.index == 1:
            self.head.bias.data += 0
"""


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seeds": 1996}, ("seed", "seed", "1993", "1996")),
        ({"settings": {"epochs": 1}}, ("setting", "epochs", "2", "1")),
        ({"backbone": "tiny-vit"}, ("backbone", "name", "tiny-resnet", "tiny-vit")),
        ({"precision": "bf16"}, ("precision", "precision", "float32", "bfloat16")),
    ],
)
def test_the_cause_is_named_and_nothing_else(lab, change, cause):
    runs = [lab.run("slow-learner", **{"precision": "fp32"} | each) for each in ({}, change)]
    found = clbench.compare(*(run.folders[0] for run in runs))
    assert cause in found.differences
    assert {difference.kind for difference in found.differences} == {cause[0]}
    assert found.gap.points == pytest.approx(runs[1].results[0].score - runs[0].results[0].score)


def test_an_edit_is_shown_with_the_task_at_which_it_begins_to_matter(lab, cli):
    plugin = lab.folder / "mine.py"
    first, second = (
        lab.run(write(plugin, PLUGIN.replace("+= 0", edit))).folders[0] for edit in ("+= 0", "+= 99")
    )
    plugin.unlink()
    done = cli(f"compare {first} {second}")
    assert "-            self.head.bias.data += 0\n+            self.head.bias.data += 99" in done.out
    assert "The curves part at task 2." in done.out
    assert "They predict the same class" in cli(f"compare {first} {first}").out


def test_runs_on_other_images_get_no_verdict(lab, cli):
    first, second = (lab.run("ncm", limit=limit).folders[0] for limit in (None, 3))
    assert "not tested" in cli(f"compare {first} {second}").out
    done = cli(f"compare {first} {lab.out}")
    assert (done.status, str(second) in done.err) == (2, True)


@pytest.mark.parametrize("scenario", ["class-incremental", "task-incremental"])
def test_points_add_up_to_the_score(lab, scenario):
    write(lab.benchmark, f'scenario = "{scenario}"\n' + lab.benchmark.read_text())
    report = lab.run("ncm")
    earned = points_per_image(report.results[0], read_answers(report.folders[0], report.results[0]))
    assert earned.mean() == pytest.approx(report.results[0].score)


@pytest.mark.parametrize(
    ("images", "seeds", "least"), [(2000, 1, 0.035), (360, 1, 0.03), (20, 1, 0), (2000, 3, 0)]
)
def test_equal_methods_raise_a_false_alarm_about_one_time_in_twenty(images, seeds, least):
    generator = np.random.default_rng(0)

    def alarm():
        ease = generator.beta(2, 1, images) + generator.normal(0, 0.02 * (seeds > 1), (2, seeds, 1))
        return paired_gap(*100.0 * (generator.random((2, seeds, images)) < ease)).is_real

    assert least <= np.mean([alarm() for _ in range(1000)]) <= 0.067


def test_the_interval_agrees_with_scipys_bootstrap():
    first, second = 100.0 * (np.random.default_rng(1).random((2, 1500)) < [[0.8], [0.74]])
    expected = stats.bootstrap(
        [first - second], np.mean, method="percentile", n_resamples=4000, random_state=0
    )
    gap = paired_gap([first], [second])
    assert (gap.low, gap.high) == pytest.approx(tuple(expected.confidence_interval), abs=0.25)
    assert gap.is_real


@pytest.mark.parametrize(("right", "images"), [(6, 7), (0, 5), (40, 40), (310, 359)])
def test_wilsons_interval_is_scipys(right, images):
    expected = stats.binomtest(right, images).proportion_ci(method="wilson")
    assert wilson(100 * right / images, images) == pytest.approx((100 * expected.low, 100 * expected.high))
