import os
import shutil

import pytest

import clbench
from clbench.results.identity import run_id
from support.runs import TINY_TOML, Lab, write

HOSTILE = "</script><img src=x onerror=alert(1)>{{ 7 * 7 }}\"'"


@pytest.fixture(scope="package")
def filled(tmp_path_factory):
    """A folder of runs with every kind of result, and with hostile text in a method's name."""
    lab = Lab(tmp_path_factory.mktemp("filled"))
    lab.report = lab.run("slca,ncm,replay,joint", seeds="1993,1996", reference=True)
    lab.run("ncm", backbone="tiny-vit")
    lab.run("ncm", benchmark="digits-cil-5", backbone="tiny-resnet", limit=3)
    renamed = lab.report.results[0].model_copy(
        update={"method": HOSTILE, "built_in": False, "notes": [HOSTILE]}
    )
    renamed = renamed.model_copy(update={"id": run_id(renamed)})
    write(lab.out / "other" / "result.json", renamed.model_dump_json())
    lab.analysis = clbench.analyze("ncm", benchmark=lab.benchmark, out=lab.out).page
    lab.for_pretraining()
    stages = write(lab.folder / "stages.toml", lab.benchmark.read_text().replace('"tiny"', '"stages"'))
    write(lab.benchmark, TINY_TOML)
    lab.run("warm-start,retrain", benchmark=stages, reference=True)
    clbench.build_leaderboard(lab.out, own_data=True)
    lab.hostile, lab.site = HOSTILE, lab.out / "site"
    return lab


@pytest.fixture(scope="package")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright")
    chromium = os.environ.get("CLBENCH_TEST_CHROMIUM") or shutil.which("chromium")
    if chromium is None:
        pytest.skip("needs chromium on PATH, or in CLBENCH_TEST_CHROMIUM")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--disable-quic"])
