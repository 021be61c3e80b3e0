"""What gives a run another id, and what must not."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import create_model

import clbench
from clbench import methods
from clbench.methods.slow_learner import SlowLearner
from clbench.plugins.registry import built_in_versions
from clbench.plugins.source import source_fingerprint
from clbench.protocol import registry
from clbench.protocol.benchmark import Benchmark, Pipeline
from clbench.results import identity, metrics
from clbench.results.schema import Metrics, RunIdentity
from support.datasets import write_class_folders
from support.runs import write

PLUGIN = '''
    """Halves the features."""
    from clbench.methods.ncm import NearestClassMean

    class Mine(NearestClassMean):
        def forward(self, images):
            return super().forward(images) * 0.5
'''
IDS_OF_ALL_METHODS = """
from clbench.plugins.loader import load_method
from clbench.plugins.registry import built_in_methods
print([(load_method(name).fingerprint, load_method(name).versions) for name in built_in_methods()])
"""


def run_id(lab, method="slow-learner", **options):
    return lab.start(method, **options).job.id


def rows(report):
    return {entry.label: entry.unranked_because for ranking in report.rankings for entry in ranking.entries}


def test_a_new_protocol_field_changes_the_id_only_away_from_its_default(lab, monkeypatch):
    before = run_id(lab)
    pipeline = create_model("Pipeline", __base__=Pipeline, blur=(float, 0.0))
    later = create_model("Benchmark", __base__=Benchmark, repeats=(int, 0), input=(pipeline, pipeline()))
    monkeypatch.setattr(registry, "Benchmark", later)
    monkeypatch.setattr("clbench.protocol.benchmark.Benchmark", later)
    monkeypatch.setattr("clbench.protocol.benchmark.Pipeline", pipeline)

    assert lab.start("slow-learner").job.spec.setup.benchmark.repeats == 0
    assert run_id(lab) == before
    text = lab.benchmark.read_text()
    for changed in (f"repeats = 2\n{text}", text.replace("input = {", "input = { blur = 0.5,")):
        write(lab.benchmark, changed)
        assert run_id(lab) != before


def test_a_new_field_of_a_result_changes_the_id_only_away_from_its_default(lab, monkeypatch):
    job = lab.start("ncm").job
    before, later = job.id, create_model("RunIdentity", __base__=RunIdentity, parent=(str, ""))
    monkeypatch.setattr(identity, "RunIdentity", later)
    assert identity.run_id(later(**dict(job.identity))) == before
    assert identity.run_id(later(**dict(job.identity), parent="0123")) != before


def test_a_new_setting_of_a_built_in_changes_the_id_only_away_from_its_default(lab, monkeypatch):
    before, home = run_id(lab), SlowLearner.__module__
    later = create_model("Config", __base__=SlowLearner.Config, __module__=home, mixup=(float, 0.0))
    monkeypatch.setattr(SlowLearner, "Config", later)
    assert run_id(lab) == before != run_id(lab, mixup=0.2)


def test_an_entry_verifies_after_a_metric_is_added(lab, monkeypatch):
    lab.run("ncm")
    entry = clbench.submit(lab.out, name="old", to=lab.folder / "to", authors=["A"], licence="MIT")
    later = create_model("Metrics", __base__=Metrics, worst_acc=(float | None, None))
    monkeypatch.setattr(metrics, "Metrics", lambda **figures: later(**figures, worst_acc=12.5))
    assert clbench.verify(entry)[0].problems == []


def test_a_comment_or_docstring_in_the_built_in_files_changes_no_id(tmp_path):
    copy = shutil.copytree(Path(methods.__file__).parent, tmp_path / "methods")
    for file in copy.rglob("*.py"):
        file.write_text(file.read_text().replace('"""', '"""Edited. ', 1) + "# A comment\n")
    script = f"import clbench.methods\nclbench.methods.__path__[:] = [{str(copy)!r}]\n{IDS_OF_ALL_METHODS}"
    printed = []
    exec(IDS_OF_ALL_METHODS, {"print": printed.append})
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == str(printed[0])


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("Halves the features.", "Scales the logits.", True),
        ("* 0.5", "* 0.5  # a half", True),
        ("images):\n", 'images):\n            """A docstring."""\n\n', True),
        ("* 0.5", "* (.50)", True),
        ("* 0.5", "* 0.6", False),
        ("* 0.5", "+ 0.5", False),
    ],
)
def test_only_a_plug_ins_syntax_decides_its_id(lab, old, new, same):
    before = run_id(lab, write(lab.folder / "mine.py", PLUGIN))
    assert (run_id(lab, write(lab.folder / "mine.py", PLUGIN.replace(old, new))) == before) == same


def test_a_syntax_tree_has_one_fingerprint_on_every_python(tmp_path):
    source = "class A:\n    def f(self, *a, b=1.5): return f'{a!r:>{b}} é' 'x', [c for c in a if c], b'\\0'\n"
    assert source_fingerprint([write(tmp_path / "a.py", source)]).startswith("d99b632939607f9d")


def test_a_commented_plug_in_is_not_run_again_and_can_be_submitted(lab):
    plugin = write(lab.folder / "mine.py", PLUGIN)
    lab.run(plugin)
    write(plugin, PLUGIN + "    # For the paper.\n")
    assert lab.run(plugin).plan.runs[0].state == "done"
    entry = clbench.submit(
        lab.out, name="mine", to=lab.folder / "to", method=str(plugin), authors=["A"], licence="MIT"
    )
    assert clbench.verify(entry)[0].problems == []


@pytest.mark.parametrize("raised", ["ncm", "the harness"])
def test_a_raised_version_supersedes_older_results_which_still_verify(lab, monkeypatch, raised):
    (old,) = lab.run("ncm").results
    entry = clbench.submit(lab.out, name="old", to=lab.folder / "to", authors=["A"], licence="MIT")
    plugin = write(lab.folder / "mine.py", PLUGIN)
    of_plugin, of_other = run_id(lab, plugin), run_id(lab, "replay")
    if raised == "ncm":
        monkeypatch.setitem(built_in_versions(), "ncm", 2)
    else:
        monkeypatch.setattr(identity, "ENGINE_VERSION", 2)

    report = lab.run("ncm", seeds=1993)
    assert report.results[0].id != old.id
    assert run_id(lab, plugin) != of_plugin
    assert (run_id(lab, "replay") == of_other) == (raised == "ncm")
    assert clbench.verify(entry)[0].problems == []
    page = report.page.with_name("benchmark-tiny.html").read_text()
    assert f"ncm [superseded] (unranked: version 1 of {raised})" in page
    assert rows(report)["ncm"] == ""


def test_an_edited_plug_in_supersedes_its_earlier_self_until_the_edit_is_undone(lab):
    plugin = write(lab.folder / "mine.py", PLUGIN)
    (first,) = lab.run(plugin).results
    edited = lab.run(write(plugin, PLUGIN.replace("0.5", "0.6")))
    assert rows(edited) == {"mine": "", "mine [superseded]": "its source was edited"}
    undone = lab.run(write(plugin, PLUGIN))
    assert [entry.runs[0].id for entry in undone.rankings[0].ranked] == [first.id]


def test_changed_images_supersede_the_runs_on_the_earlier_ones(lab):
    write_class_folders(photos := lab.folder / "photos")
    options = {"data": photos, "tasks": 2, "backbone": "tiny-resnet", "benchmark": None}
    (old,) = lab.run("ncm", **options).results
    next(path for path in photos.rglob("*") if path.is_file()).unlink()
    report = lab.run("ncm", **options)
    page = report.page.with_name(f"benchmark-{old.benchmark}.html").read_text()
    assert rows(report) == {"ncm": ""}
    assert "ncm [superseded] (unranked: its images have changed)" in page
