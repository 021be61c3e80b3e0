"""What is too large is refused quickly, and what a kill leaves behind stops nothing."""

import json
import shutil
import time
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

import clbench
from clbench.entries.submit import pack_results
from support.data_images import put
from support.runs import TINY_TOML, write

SUBMISSIONS = Path(__file__).parents[2] / "submissions"


@pytest.fixture
def entry(tmp_path):
    shutil.copytree(SUBMISSIONS / "linear-evaluation", tmp_path / "submissions" / "good")
    return Path(shutil.copytree(SUBMISSIONS / "feature-anchor", tmp_path / "submissions" / "bad"))


def metadata(text):
    return lambda entry: put(entry / "submission.toml", text)


def result(**changes):
    def spoil(entry):
        path = next(entry.rglob("result.json"))
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return spoil


def many_labels(entry):
    with zipfile.ZipFile(next(entry.rglob("*.npz")), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, count in {"labels": 190_000_000, "predictions": 0}.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, np.zeros(count, np.int8))


def many_files(entry):
    for number in range(10_000):
        (entry / str(number)).touch()


SPOILERS = {
    "a long number": (metadata("licence=" + "9" * 5000), "too long"),
    "a long hexadecimal number": (metadata("licence=0x" + "f" * 5000), "too long"),
    "a dotted key": (metadata("a." * 100_000 + "a=1"), "too long"),
    "a dotted key in quotes": (metadata('"\\"".' * 40_000 + "a=1"), "too long"),
    "a large file": (metadata("#" * 300_000), "oversized"),
    "many labels": (many_labels, "oversized"),
    "many test images": (result(test_counts=[10**6] * 10), "more than 500,000 test images"),
    "many classes": (result(task_sizes=[10**12] * 10), "more than 50,000 classes"),
    "a long seed": (result(seed=10**4000), "seed"),
    "a large plug-in": (lambda entry: put(entry / "method.py", "a=1\n" * 10**6), "oversized"),
    "a deep plug-in": (lambda entry: put(entry / "method.py", "-" * 10**5 + "1"), "bad"),
    "many files": (many_files, "more than 10,000 files"),
}


def within_limits(work):
    """Processor time, so that a busy machine does not fail the test."""
    start = time.process_time()
    work()
    assert time.process_time() - start < 2
    tracemalloc.start()
    try:
        outcome = work()
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()
    return outcome


@pytest.mark.parametrize("kind", SPOILERS)
def test_an_entry_past_a_limit_fails_quickly_and_alone(kind, entry):
    spoil, words = SPOILERS[kind]
    spoil(entry)
    assert words in " ".join(within_limits(lambda: clbench.verify(entry))[0].problems)
    assert set(clbench.leaderboard_frame(entry.parent).entry) == {"good"}


@pytest.mark.parametrize("seeds", ["9" * 5000, range(10**9), 2**32], ids=["long", "many", "large"])
def test_seeds_past_their_limits_are_refused(seeds, lab):
    def refusal():
        with pytest.raises(clbench.InputError, match="eeds") as error:
            lab.run("ncm", seeds=seeds)
        return str(error.value)

    assert len(within_limits(refusal)) < 300


def test_a_benchmark_file_with_too_many_seeds_is_refused(lab):
    write(lab.benchmark, TINY_TOML.replace("[1993, 1996]", str(list(range(20_000)))))
    with pytest.raises(clbench.InputError, match="at most 1000"):
        lab.run("ncm", seeds=None, dry_run=True)


def test_a_single_author_needs_no_list(entry):
    put(entry / "submission.toml", 'authors = "A B"\nlicence = "MIT"')
    assert clbench.verify(entry)[0].metadata.authors == ("A B",)


def test_what_a_killed_submit_left_is_ignored_and_then_cleared(entry, cli, lab):
    shutil.copytree(entry, entry.parent / ".packing-abcd1234" / "mine")
    assert (cli("verify submissions").status, cli("leaderboard submissions").status) == (0, 0)
    lab.run("ncm")
    clbench.submit(lab.out, name="mine", to=entry.parent)
    assert sorted(path.name for path in entry.parent.iterdir()) == ["bad", "good", "mine"]


def test_a_submit_under_way_is_left_alone(lab, monkeypatch):
    def pack_after_another(*arguments):
        monkeypatch.undo()
        runs = pack_results(*arguments)
        clbench.submit(lab.out, name="other", to=lab.folder / "to")
        return runs

    lab.run("ncm")
    monkeypatch.setattr("clbench.entries.submit.pack_results", pack_after_another)
    assert clbench.verify(clbench.submit(lab.out, name="mine", to=lab.folder / "to"))[0].passed


def test_the_next_command_clears_temporary_files_and_mends_the_plotting_script(lab):
    report = lab.run("ncm")
    (script,) = report.page.parent.glob("plotly-*.js")
    whole = script.read_bytes()
    script.write_bytes(whole[:1000])
    litter = [put(folder / ".a.html.0123abcd.tmp", "") for folder in (script.parent, report.folders[0])]
    lab.run("ncm")
    assert script.read_bytes() == whole
    assert not any(path.exists() for path in litter)
