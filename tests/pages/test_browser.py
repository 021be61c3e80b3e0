"""The pages in a real, headless Chromium."""

import pytest

from clbench.leaderboard.table import page_of


@pytest.fixture
def page(browser, filled):
    page, trouble = browser.new_page(), []
    page.on("pageerror", trouble.append)
    page.on("dialog", lambda dialog: trouble.append(dialog.message))
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on(
        "request", lambda request: request.url.startswith(filled.out.as_uri()) or trouble.append(request.url)
    )
    yield page
    page.close()
    assert trouble == []


def methods(page):
    return (
        page.locator("[data-backbone=tiny-resnet]")
        .first.locator("tbody tr:visible td:nth-child(2)")
        .all_text_contents()
    )


@pytest.mark.parametrize(
    ("name", "plots"),
    [
        ("index.html", 6),
        ("suite-demo.html", 1),
        ("suite-class-incremental.html", 0),
        ("benchmark-tiny.html", 8),
        ("benchmark-stages.html", 5),
        ("benchmark-cifar100-til-10.html", 0),
        ("method-slca.html", 1),
        ("method-warm-start.html", 0),
    ],
)
def test_every_kind_of_page_draws_and_fits_a_phone(page, filled, name, plots):
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto((filled.site / name).as_uri())
    assert page.locator(".plot:visible:has(.trace, .hm)").count() == plots
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_closed_plots_draw_when_opened_and_the_analysis_draws(page, filled):
    page.goto((filled.site / "benchmark-stages.html").as_uri())
    page.locator("summary").press("Enter")
    page.wait_for_selector("details .trace", state="attached")
    page.goto(filled.analysis.as_uri())
    assert page.locator(".scatterlayer .trace").count() == 5


def test_tables_sort_by_keyboard_and_filter(page, filled):
    page.goto((filled.site / "benchmark-tiny.html").as_uri())
    card = page.locator("[data-backbone=tiny-resnet]")
    state = card.get_by_role("button", name="Added state")

    def sizes():
        return [
            float(cell.get_attribute("data-value")) for cell in card.locator("td:nth-last-child(3)").all()
        ]

    state.press("Enter")
    assert sizes() == sorted(sizes(), reverse=True) != sorted(sizes())
    state.press("Space")
    assert sizes() == sorted(sizes())
    assert card.locator("th[aria-sort=ascending]").inner_text() == "Added state"

    page.get_by_label("Replay").select_option("no")
    assert {"slca", "ncm", "scratch (reference)"} < set(methods(page))
    assert "replay" not in methods(page)
    page.get_by_label("Replay").select_option("yes")
    assert [name for name in methods(page) if "(" not in name] == ["replay"]
    page.get_by_role("combobox", name="Backbone").select_option("tiny-vit")
    assert [heading.strip() for heading in page.locator("h3:visible").all_text_contents()] == ["tiny-vit"]


def test_hostile_text_stays_text(page, filled):
    page.goto((filled.site / "benchmark-tiny.html").as_uri())
    assert filled.hostile in page.locator(".legendtext").all_text_contents()
    page.get_by_role("link", name=filled.hostile).click()
    assert page.url.endswith(page_of("method", filled.hostile))
    assert page.locator("h1").inner_text() == filled.hostile


def test_the_dark_theme_follows_the_system_and_exports_download(page, filled):
    page.goto((filled.site / "suite-class-incremental.html").as_uri())
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    with page.expect_download() as download:
        page.get_by_role("link", name="LaTeX").click()
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
    assert r"91.53 $\pm$ 0.28" in download.value.path().read_text()
