"""Damage to any file that clbench stores is noticed, and never changes a score."""

import os
import random
import shutil

import pytest

import clbench
from clbench.runner.run import Run
from support.cases import case_numbers
from support.datasets import write_class_folders
from support.runs import Lab

KINDS = [
    "cache/images/*/*",
    "cache/features/**/*.safetensors",
    "runs/**/after-task-*",
    "runs/**/task-*-fit-*",
    "runs/**/predictions.npz",
    "runs/**/result.json",
    "runs/**/steps-taken",
    "runs/.plans/*",
]


def run(lab):
    options = {"benchmark": None, "data": lab.folder / "photos", "tasks": 2, "backbone": "tiny-resnet"}
    settings = {"epochs": 2, "batch_size": 8, "views": 0}
    report = lab.run("ncm,replay,linear", overrides={"image_size": 16}, settings=settings, **options)
    predictions = [clbench.read_predictions(folder)[1].tolist() for folder in report.folders]
    return [(result.id, result.metrics) for result in report.results], predictions


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """ncm is finished, replay was stopped late in its second task, and linear has features waiting."""
    lab, score = Lab(tmp_path_factory.mktemp("damage")), Run.test
    write_class_folders(lab.folder / "photos", classes=4, per_class=10, test_per_class=10)

    def stop_in_replay(self, index):
        if (self.job.spec.method.name, index) == ("replay", 1):
            raise KeyboardInterrupt
        score(self, index)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CLBENCH_CACHE", str(lab.folder / "cache"))
        patch.setattr(Run, "test", stop_in_replay)
        with pytest.raises(KeyboardInterrupt):
            run(lab)
        patch.setattr(Run, "test", score)
        for name in ("cache", "runs"):
            shutil.copytree(lab.folder / name, lab.folder / "sound" / name)
        yield lab, run(lab)


def restored(lab):
    for name in ("cache", "runs"):
        shutil.rmtree(lab.folder / name)
        shutil.copytree(lab.folder / "sound" / name, lab.folder / name)


def zero_a_quarter(content, generator):
    start = generator.randrange(len(content) * 3 // 4)
    content[start : start + len(content) // 4] = bytes(len(content) // 4)


def flip_a_bit(content, generator):
    content[generator.randrange(len(content))] ^= 1 << generator.randrange(8)


def change_a_digit(content, generator):
    at = generator.choice([at for at, byte in enumerate(content) if 48 <= byte <= 57] or [0])
    content[at] = 48 + (content[at] - 47) % 10


def cut_short(content, generator):
    del content[generator.randrange(len(content)) :]


def damage(path, how, generator):
    """As a failing disk would: the time of modification stays."""
    status, content = path.stat(), bytearray(path.read_bytes())
    how(content, generator)
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("kind", KINDS[:5])
def test_a_zeroed_quarter_is_made_again(kind, stopped):
    lab, expected = stopped
    restored(lab)
    sound = {path: path.read_bytes() for path in lab.folder.glob(kind)}
    assert sound
    for path, content in sound.items():
        quarter = len(content) // 4
        path.write_bytes(content[: 2 * quarter] + bytes(quarter) + content[3 * quarter :])
    assert run(lab) == expected
    if kind.startswith("cache"):
        remade = [len(path.read_bytes().split(bytes(len(content) // 4))) for path, content in sound.items()]
        assert 1 in remade


@pytest.mark.parametrize("case", case_numbers(8))
def test_random_damage_changes_no_score(case, stopped):
    (lab, expected), generator = stopped, random.Random(case)
    restored(lab)
    path = generator.choice(sorted(lab.folder.glob(KINDS[case % len(KINDS)])))
    damage(path, generator.choice([zero_a_quarter, flip_a_bit, change_a_digit, cut_short]), generator)
    if path.name == "result.json" and b'"schema_version": 2,' not in path.read_bytes():
        # It may now claim a newer format, which must not be overwritten.
        with pytest.raises(clbench.InputError):
            clbench.read_result(path)
        path.unlink()
    assert run(lab) == expected


def test_a_result_with_a_changed_score_is_left_off_the_leaderboard_and_run_again(stopped):
    lab, expected = stopped
    restored(lab)
    (path,) = lab.out.rglob("result.json")
    path.write_text(path.read_text().replace('"last_acc": ', '"last_acc": 0.5, "was": '))
    assert "last_acc does not follow from its accuracies" in clbench.build_leaderboard(lab.out).problems[0]
    assert run(lab) == expected


@pytest.mark.parametrize("name", ["state.safetensors", "backbone.safetensors"])
def test_a_damaged_stage_a_is_trained_again(name, lab):
    options = {"overrides": {"probes": [], "budgets": [44]}}
    first = lab.for_pretraining().run("continual", **options)
    sound = (path := first.folders[0] / name).read_bytes()
    path.write_bytes(sound[:-999] + bytes(999))
    shutil.rmtree(first.folders[1])
    again = lab.run("continual", **options)
    assert path.read_bytes()[-999:] == sound[-999:]
    assert [result.in_distribution for result in again.results] == [r.in_distribution for r in first.results]
