import json
import os
import re
import shutil

import pytest

import clbench
from support.runs import write

HOSTILE = "</script><img src=x onerror=alert(1)>{{ 7 * 7 }}"


@pytest.fixture
def report(lab):
    return lab.run("slca,ncm", seeds="1993,1996", reference=True)


def test_the_plot_holds_each_methods_mean_curve(report):
    (figure,) = re.findall(r'<script type="application/json">(.*?)</script>', report.page.read_text())
    curves = {trace["name"]: trace["y"] for trace in json.loads(figure)["data"]}
    slca = [result for result in report.results if result.method == "slca"]
    assert curves.keys() == {"slca", "ncm", "scratch (reference)"}
    assert curves["slca"][0] == pytest.approx(sum(result.accuracy[0][0] for result in slca) / 2)
    assert curves["slca"][-1] == pytest.approx(sum(result.score for result in slca) / 2)


def test_a_broken_result_is_named_and_the_page_is_still_built(report, lab, cli):
    write(lab.out / "other" / "result.json", "{")
    done = cli("leaderboard --out public")
    assert done.status == 1
    assert "other/result.json cannot be read" in done.err
    assert (lab.folder / "public" / "index.html").read_text() == report.page.read_text()


@pytest.fixture
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright")
    chromium = os.environ.get("CLBENCH_TEST_CHROMIUM") or shutil.which("chromium")
    if chromium is None:
        pytest.skip("needs chromium on PATH, or in CLBENCH_TEST_CHROMIUM")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--disable-quic"])


def test_pages_draw_in_a_browser_without_errors_or_a_network(report, lab, browser):
    renamed = report.results[0].model_copy(update={"method": HOSTILE, "id": "other"})
    write(lab.out / "other" / "result.json", renamed.model_dump_json())
    leaderboard = clbench.build_leaderboard(lab.out).page
    analysis = clbench.analyze("ncm", benchmark=lab.benchmark, out=lab.out).page
    page, trouble = browser.new_page(), []
    page.on("pageerror", trouble.append)
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on(
        "request", lambda request: request.url.startswith(lab.out.as_uri()) or trouble.append(request.url)
    )

    page.goto(leaderboard.as_uri())
    page.wait_for_selector(".legendtext")
    assert page.locator(".scatterlayer .trace").count() == 4
    assert HOSTILE in page.locator("td.text").all_text_contents()
    assert HOSTILE in page.locator(".legendtext").all_text_contents()
    page.goto(analysis.as_uri())
    page.wait_for_selector(".legendtext")
    assert page.locator(".scatterlayer .trace").count() == 5
    assert trouble == []
