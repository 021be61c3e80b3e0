import csv
import io
import re
import shutil
import signal
import subprocess
import sys
from statistics import stdev
from urllib.request import ProxyHandler, build_opener

import pytest
from hypothesis import given
from hypothesis import strategies as st

import clbench
from clbench.leaderboard import published
from clbench.leaderboard.site import Leaderboard
from clbench.leaderboard.table import FORMATS, Table, as_latex, number, slug
from clbench.protocol.registry import benchmarks
from clbench.results.ranking import rank
from support.pages import plot_in
from support.runs import write

as_csv, as_markdown = FORMATS["csv"].render, FORMATS["markdown"].render
NASTY = Table.of(
    "nasty",
    [
        {"Method": text, "Score": number(-1.5, 0.2)}
        for text in (
            "a_b & 50% #1 $x$ {y} ~^",
            r"\input{none}",
            "[3cm]",
            "* 汉 é",
            "=1+1",
            "@x",
            "-cmd",
            "a|b\n<i>",
        )
    ],
)


def test_the_plot_holds_each_methods_mean_curve(filled):
    traces = plot_in(filled.site / "benchmark-tiny.html", "Accuracy after each task")["data"]
    curves = {trace["name"]: trace["y"] for trace in traces if "name" in trace}
    band = next(trace["y"] for trace in traces if trace.get("meta") == "slca" and "fill" in trace)
    slca = [result for result in filled.report.results if result.method == "slca"]
    assert curves.keys() > {"slca", "ncm", "scratch (bound)", "joint (bound)"}
    assert curves["slca"][0] == pytest.approx(sum(result.accuracy[0][0] for result in slca) / 2)
    assert curves["slca"][-1] == pytest.approx(sum(result.score for result in slca) / 2)
    assert band[2] - band[3] == pytest.approx(2 * stdev(result.score for result in slca), abs=1e-5)


def test_every_link_within_the_site_leads_somewhere(filled):
    for page in filled.site.glob("*.html"):
        for address in re.findall(r'(?:href|src)="(?!data:|https://|#)([^"#]*)', page.read_text()):
            assert (filled.site / address).is_file(), (page.name, address)


def test_a_suite_without_results_shows_published_figures_and_its_command(filled):
    page = (filled.site / "suite-class-incremental.html").read_text()
    assert "clbench run --method slca --suite class-incremental" in page
    assert "91.53 ± 0.28" in page


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text[:99], "cannot be read"),
        (lambda text: "[" * 99_999, "cannot be read"),
        (lambda text: text, "is a duplicate"),
        (lambda text: " " * 5_000_000 + text, "is oversized"),
        (lambda text: text.replace('"schema_version": 2', '"schema_version": 99'), "has format 99"),
        (lambda text: text.replace('"incremental"', '"pretraining"'), "is not a clbench result"),
        (lambda text: text.replace('"slca"', '"\\ud800"'), "not valid Unicode"),
        (lambda text: text.replace('"flops": ', '"flops": ' + "9" * 400), "cost.flops"),
    ],
)
def test_a_bad_result_is_named_and_the_site_is_built_from_the_rest(filled, cli, tmp_path, spoil, cause):
    shutil.copytree(filled.report.folders[0], tmp_path / "runs" / "good")
    write(
        tmp_path / "runs" / "other" / "result.json",
        spoil((filled.report.folders[0] / "result.json").read_text()),
    )
    done = cli("leaderboard --out public")
    assert done.status == 1
    assert re.search(f"other/result.json .*{cause}", done.err)
    assert ">slca</a>" in (tmp_path / "public" / "index.html").read_text()


def test_pages_of_removed_results_go_and_other_files_stay(filled, tmp_path):
    write(tmp_path / "mine.html", "mine")
    clbench.build_leaderboard(filled.out, out=tmp_path)
    clbench.build_leaderboard(filled.report.folders[0], out=tmp_path)
    assert [path.name for path in tmp_path.glob("run-*")] == [f"run-{filled.report.results[0].id}.html"]
    assert (tmp_path / "mine.html").exists()


@given(st.text(), st.text())
def test_any_name_gives_a_file_name_of_its_own(first, second):
    assert re.fullmatch(r"[a-z0-9_+.-]*", slug(first))
    assert ".." not in slug(first)
    assert (slug(first) == slug(second)) == (first == second)


def test_exports_keep_text_as_text():
    cells = [row[0] for row in csv.reader(io.StringIO(as_csv(NASTY)))]
    assert cells[5:8] == ["'=1+1", "'@x", "'-cmd"]
    assert as_csv(NASTY).splitlines()[5] == "'=1+1,-1.5,0.2"
    assert as_markdown(NASTY).splitlines()[-1] == r"| a\|b \<i\> | -1.5 ± 0.2 |"
    assert r"a\_b \& 50\% \#1 \$x\$ \{y\}" in as_latex(NASTY)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_export_compiles(filled, tmp_path):
    tables = [
        clbench.export_table(filled.out, format="latex", table=name).text
        for name in ("all", "tiny", "published-class-incremental")
    ]
    body = "\n\n".join([as_latex(NASTY), *tables])
    (tmp_path / "t.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "-no-shell-escape", "t.tex"],
        cwd=tmp_path,
        capture_output=True,
        stdin=subprocess.DEVNULL,
    )
    assert done.returncode == 0, done.stdout[-800:]


def test_the_frame_and_the_csv_hold_the_numbers(filled, cli):
    frame = (
        clbench.leaderboard_frame(filled.out)
        .query("benchmark == 'tiny' and backbone == 'tiny-resnet'")
        .set_index("method")
    )
    slca, scratch = (
        [r.score for r in filled.report.results if r.method == name] for name in ("slca", "scratch")
    )
    rows = list(csv.DictReader(io.StringIO(cli(f"leaderboard {filled.out} --format csv").out)))
    assert frame.loc["slca", "relative"] == pytest.approx(sum(slca) / 2 / scratch[0] - 1)
    assert frame.loc["slca", "ci95"] == pytest.approx(12.706 * abs(slca[0] - slca[1]) / 2, rel=1e-4)
    assert float(next(row for row in rows if row["method"] == "slca")["accuracy"]) == pytest.approx(
        sum(slca) / 2, abs=0.01
    )
    assert "Did you mean 'tiny'" in cli(f"leaderboard {filled.out} --format csv --table tini").err


def test_published_figures_are_whole_and_agree_where_the_papers_repeat_them():
    figures = published.figures()
    repeats, setting = {}, ("paper", "benchmark", "backbone", "method", "settings")
    for figure in (
        figure
        for figure in figures
        if figure["table"] and figure["method"] and "Erratum" not in figure["note"]
    ):
        repeats.setdefault(tuple(figure[key] for key in setting), set()).add(figure["accuracy"])
    assert {figure["benchmark"] for figure in figures} <= benchmarks().keys()
    assert all(len(values) == 1 for values in repeats.values())
    assert repeats["zhang", "cifar100-cil-10", "vit_base_patch16_224.augreg_in21k", "finetune", ""] == {
        "41.77"
    }


def test_a_matching_run_stands_beside_its_published_figure(filled):
    changes = {
        "benchmark": "cifar100-r50-cil-10",
        "backbone": "resnet50.a1_in1k",
        "method": "linear-replay",
        "changed_settings": {"views": 0},
    }
    run = filled.report.results[0].model_copy(update=changes)
    figures = published.figures_of([run.benchmark])
    table = published.figures_table("name", figures, rank([run]))
    (row,) = [row.cells for row in table.rows if row.cells["Measured"].numbers]
    assert [row[key].text for key in ("Published", "Difference", "Row")] == [
        "59.54",
        f"{run.score - 59.54:+.1f}",
        "Supervised + replay",
    ]
    assert row["Why they may differ"].text.startswith(
        "Other weights: resnet50.a1_in1k. Settings: views=0. Seeds: 1 here, 3 there."
    )
    assert any("all 100 classes" in note for note in published.notes(figures))


def test_a_page_starts_with_the_benchmarks_own_weights_and_ends_with_custom_runs(filled):
    own, base = benchmarks()["cifar100-cil-10"].backbone, filled.report.results[0]
    wanted = [(own, False), ("a-name-that-sorts-first", False), (own, True)]
    runs = [
        base.model_copy(
            update={"benchmark": "cifar100-cil-10", "id": f"{at}", "backbone": name, "custom": custom}
            | {"fingerprints": base.fingerprints.model_copy(update={"weights": f"{at}"})}
        )
        for at, (name, custom) in enumerate(wanted)
    ]
    pages = Leaderboard(runs[::-1], complete=False).pages()
    for kind, name in (("suite", "class-incremental"), ("benchmark", "cifar100-cil-10")):
        shown = [section["run"] for section in pages[f"{kind}-{name}.html"][1][kind]["rankings"]]
        assert [(run.backbone, run.custom) for run in shown] == wanted


def test_serving_binds_to_loopback_and_imports_no_torch(filled, tmp_path):
    program = "import sys; sys.modules['torch'] = None; from clbench.cli.app import main; main()"
    command = [
        sys.executable,
        "-c",
        program,
        "leaderboard",
        filled.out,
        "--out",
        tmp_path,
        "--serve",
        "--port",
        "0",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            server.stdout.readline()
            address = re.search(r"http://127\.0\.0\.1:\d+/", server.stdout.readline())[0]
            assert b"clbench leaderboard" in build_opener(ProxyHandler({})).open(address).read()
        finally:
            server.send_signal(signal.SIGTERM)
