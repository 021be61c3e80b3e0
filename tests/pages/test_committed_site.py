"""The site of the committed entries: what it advises, and that its commands do what they stand beside."""

import csv
import io
import shlex
from pathlib import Path

import pytest

from clbench.cli.app import main
from clbench.entries.collect import collect
from clbench.leaderboard import published
from clbench.leaderboard.site import Leaderboard
from clbench.leaderboard.table import FORMATS, tables_in
from clbench.protocol.settings import as_plain
from clbench.results.pretraining import ALL
from clbench.results.ranking import describe_settings
from clbench.runner.plan import plan_runs

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def pages():
    found = collect([ROOT / "submissions"])
    with pytest.MonkeyPatch.context() as patch:
        # These take most of the time, and other tests have them.
        patch.setattr("clbench.leaderboard.site.MAX_PAIRS_OF_A_SITE", 0)
        patch.setattr("clbench.leaderboard.site.has_page", lambda _: False)
        built = Leaderboard(found.results, found.metadata).pages()
    return {name: content for name, (_, content) in built.items()}


@pytest.fixture(scope="module")
def diverse(pages):
    return pages["suite-lite-diverse.html"]["suite"]["rankings"][0]


@pytest.fixture
def planned(monkeypatch):
    """The runs that a command plans. Its data and weights need not be there."""

    class PlannedError(BaseException):
        pass

    def stop(request):
        raise PlannedError(plan_runs(request).specs)

    def planned(command):
        with pytest.raises(PlannedError) as stopped:
            main([*shlex.split(command)[1:], "--dry-run", "--device", "cpu"])
        return stopped.value.args[0]

    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("clbench.runner.command.plan_runs", stop)
    monkeypatch.setattr("clbench.runner.command.require_own", lambda _: None)
    monkeypatch.setattr("clbench.runner.plan.require_writable", lambda _: None)
    monkeypatch.setattr("clbench.runner.plan._located", lambda _, setups, *__: setups)
    return planned


def rows_of(table):
    return list(csv.DictReader(io.StringIO(FORMATS["csv"].render(table))))


def test_the_command_of_each_row_plans_its_method_network_settings_and_seeds(pages, planned):
    rows = [row for name, page in pages.items() if name.startswith("method-") for row in page["rows"]]
    assert len(rows) > 100
    for row in rows:
        run, command = row["run"], row["command"]
        budget = run.stage.budget if run.stage and not run.stage.is_stage_a else None
        specs = [spec for spec in planned(command) if spec.setup.benchmark.name == run.benchmark]
        own = [spec for spec in specs if (spec.method.name, spec.budget) == (run.method, budget)]
        assert {spec.seed for spec in own} >= set(row["entry"].seeds), command
        assert {spec.seed for spec in own if not spec.is_reference} <= set(row["entry"].seeds), command
        assert {spec.method.name for spec in specs if not (spec.is_reference or spec.is_stage_a)} <= {
            run.method
        }
        assert own[0].setup.backbone_info.name in (run.backbone, run.backbone.removesuffix(".random")), (
            command
        )
        if not run.origin.superseded:
            assert run.config.items() <= own[0].stated_config.items(), command


def test_the_command_beside_each_published_figure_plans_its_method_network_and_settings(planned):
    by_command = {published.command(each, [each["benchmark"]]): each for each in published.figures()}
    for command, figure in by_command.items():
        for spec in planned(command) if command else []:
            assert (spec.method.name, spec.setup.benchmark.name) == (figure["method"], figure["benchmark"])
            assert " " in figure["backbone"] or spec.setup.backbone_info.name == figure["backbone"], command
            settings = describe_settings(as_plain(spec.config)).split(", ")
            assert set(filter(None, figure["settings"].split(", "))) <= set(settings), command


def test_an_empty_pages_command_plans_its_benchmarks(pages, planned):
    for page in (content.get("suite") or content.get("benchmark") for content in pages.values()):
        if page and not page["is_filled"]:
            names = {spec.setup.benchmark.name for spec in planned(page["command"])}
            assert names >= set(page.get("benchmarks", [page["name"]]))


def test_slcas_figure_has_its_command_and_its_download_a_citation(pages, planned):
    table = pages["suite-class-incremental.html"]["suite"]["published"]["table"]
    (row,) = [row for row in rows_of(table) if row["cifar100-cil-10"] == "91.53"]
    assert row["Source"] == "Zhang et al. (2023), Table 1, Table 2"
    assert {(spec.method.name, spec.setup.benchmark.name) for spec in planned(row["Command"])} == {
        ("slca", f"{data}-cil-10") for data in ("cifar100", "imagenet-r", "cub200", "cars196")
    }
    assert all(
        "Slow Learner with Classifier Alignment" in FORMATS[key].render(table)
        for key in ("latex", "markdown")
    )


def test_one_page_has_every_published_figure_with_ours_or_not_run(pages):
    rows = [row for source in pages["published.html"]["sources"] for row in rows_of(source["table"])]
    assert len(rows) == len(published.figures())
    measured = [row for row in rows if row["Measured"]]
    assert measured
    for row in measured:
        assert float(row["Difference"]) == pytest.approx(
            float(row["Measured"]) - float(row["Published"]), abs=0.11
        )
    assert all(row["Why they may differ"].startswith("Not ") for row in rows if not row["Measured"])
    assert all(bool(row["Command"]) != row["Why they may differ"].startswith("Not built in") for row in rows)


def test_a_suite_says_on_which_benchmarks_its_leader_wins(diverse):
    view, (best, second, *_) = diverse["views"][0], diverse["standings"].ranked
    leads = [
        100 * (one.relative - other.relative) for one, other in zip(best.present, second.present, strict=True)
    ]
    row = rows_of(view["wins"])[0]
    assert [float(row[name]) for name in diverse["standings"].benchmarks] == pytest.approx(leads, abs=0.06)
    assert int(row["Wins"]) + int(row["Ties"]) + int(row["Losses"]) == 5
    assert "On other data, the order may differ" in view["verdict"]


def test_a_suite_folds_away_the_rows_that_lack_most_of_it(diverse):
    view = diverse["views"][0]
    assert "bic" in {row["Method"].split()[0] for row in rows_of(view["partial"])}
    assert not any(
        "lacks" in row["Method"] for row in rows_of(view["table"]) if row["Method"].startswith("bic")
    )


def test_a_suites_costs_are_numbers_in_one_unit_over_all_its_benchmarks(diverse):
    row = next(row for row in rows_of(diverse["views"][0]["table"]) if row["Method"] == "slca")
    entries = next(each for each in diverse["standings"].rows if each.label == "slca").present
    assert int(row["Compute (FLOP)"]) == pytest.approx(sum(entry.cost("flops") for entry in entries))
    state = max(entry.cost("state_bytes") - entry.cost("backbone_bytes") for entry in entries)
    assert int(row["Added state (B)"]) == pytest.approx(state)


def test_the_best_trade_offs_are_the_rows_that_no_other_beats_in_both(pages):
    view = pages["suite-lite.html"]["suite"]["rankings"][0]["views"][0]
    ranked = [row for row in rows_of(view["table"]) if row["Rank"]]
    points = {
        row["Method"]: (float(f"{int(row['Compute (FLOP)']):.3g}"), float(row["Last-Acc"])) for row in ranked
    }
    unbeaten = {
        name
        for name, (cost, score) in points.items()
        if not any(c <= cost and s >= score and (c, s) != (cost, score) for c, s in points.values())
    }
    assert {point.name for point in view["costs"][0]["best"]} == unbeaten


def test_an_entrys_pretraining_runs_read_apart_and_strategies_link_to_their_cards(pages):
    rows = rows_of(pages["entry-pretraining-in-stages.html"]["table"])
    keys = ("Method", "Benchmark", "Stage", "Objective", "Images", "Seed")
    assert len({tuple(row[key] for key in keys) for row in rows}) == len(rows)
    tables = tables_in(pages["suite-continual-pretraining-stages.html"])
    assert all(row.cells["Strategy"].page in pages for table in tables for row in table.rows)


def test_the_first_pages_pretraining_cards_start_with_their_best_and_warn_of_one_seed(pages):
    cards = [card for card in pages["index.html"]["leaders"] if "All classes" in card["table"].columns]
    assert len(cards) == 2
    for card in cards:
        (how,) = card["source"].measurements
        best = max(point.probes[how].relative(ALL) for point in card["source"].points)
        assert card["table"].rows[0].cells["Probes"].value == pytest.approx(100 * best, abs=0.06)
        assert "rests on one seed" in card["caveats"][0]


def test_a_ranking_says_what_its_backbone_has_seen_and_which_rows_were_tuned(pages, diverse):
    assert "The images of tinyimagenet-lite-cil-10 come from ImageNet too" in diverse["pretraining"]
    lite = pages["suite-lite.html"]["suite"]["rankings"][0]
    assert lite["pretraining"].startswith("Pre-trained on ImageNet-1k, with labels. We have not searched")
    (note,) = [note for note in lite["views"][0]["notes"] if note.startswith("Trials")]
    assert ("fecam (3)" in note, "bic" in note, note.endswith("The others had none.")) == (True, False, True)


def test_the_full_size_rows_stand_beside_the_figures_of_pilots_protocol(pages):
    rows = {float(row["Published"]): row for row in rows_of(pages["published.html"]["measured"]["table"])}
    for figure in (81.28, 89.0, 85.7):
        assert "Other weights" not in rows[figure]["Why they may differ"]
        assert "Computed in 16-bit fixed point" in rows[figure]["Why they may differ"]
        assert ("Without test_crop=1.0" in rows[figure]["Why they may differ"]) == (figure != 81.28)
    assert float(rows[81.28]["Measured"]) == pytest.approx(81.28, abs=0.3)


def test_the_frozen_methods_have_rows_on_all_five_data_sets(diverse):
    assert {"fecam", "slda", "loranpac"} <= {row.label for row in diverse["standings"].ranked}


def test_the_rows_on_the_papers_weights_lead_the_headline_page(pages):
    first, other = pages["suite-class-incremental.html"]["suite"]["rankings"]
    assert first["standings"].example.example.backbone == "vit_base_patch16_224.augreg_in21k"
    assert other["standings"].example.example.backbone == "google/vit-base-patch16-224-in21k"
    seeds = {row.label: len(row.present[0].runs) for row in first["standings"].ranked}
    assert seeds == {"ranpac (adapter_width=0)": 3, "slda": 3, "ncm": 3, "fecam": 3}
