"""Each method runs with the settings that its authors published for the data set."""

import re
from functools import cache

import pytest
import torch

from clbench.backbones.catalog import describe_backbone
from clbench.leaderboard.rankings import remarks
from clbench.learning.fit import Stepper
from clbench.plugins.loader import load_method
from clbench.protocol.registry import benchmarks, find_benchmark
from clbench.protocol.settings import flatten, tables
from clbench.results.ranking import rank
from clbench.runner.setups import Setup
from support.runs import held_out_inputs, write

load = cache(load_method)


def resolved(method, benchmark, backbone=None):
    benchmark = find_benchmark(benchmark)
    name = backbone or benchmark.backbone
    return Setup(None, benchmark, {}, name, describe_backbone(name)).configure(load(method), {}).plain()


ENTRIES = [
    (kind, method, dataset)
    for kind in ("authors", "pilot")
    for method, table in tables(kind).items()
    for dataset in table.get("on", {})
]


@pytest.mark.parametrize(("kind", "method", "dataset"), ENTRIES)
def test_the_resolved_settings_are_those_of_the_table_of_sources(kind, method, dataset):
    table = tables(kind)[method]
    assert re.fullmatch(r"[\w-]+/[\w-]+ [0-9a-f]{12}", f"{table['repository']} {table['commit']}")
    assert table["on"][dataset]["files"]
    expected = flatten(table.get("settings", {})) | flatten(table["on"][dataset].get("settings", {}))
    of_pilot = dataset in tables("pilot").get(method, {}).get("on", {})
    users = [
        name
        for name, each in benchmarks().items()
        if each.authors_settings == dataset and (kind == "pilot") == (each.pilot_settings and of_pilot)
    ]
    assert users
    for name in users:
        found = resolved(method, name)
        # An online stream has no first task for RanPAC's adapters.
        stated = expected | {"adapter_width": 0} if "blurry" in name and method == "ranpac" else expected
        assert {key: found[key] for key in stated} == stated, name


LOSSES = {"forward_weight": 0.5, "reverse_weight": 0.5, "weight_decay": 0, "align.weight_decay": 0}
STORING = ("replay", "derpp", "er-ace", "bic", "gdumb", "icarl")


# Read from the authors' files by another reader than the table's.
@pytest.mark.parametrize(
    ("benchmark", "method", "expected"),
    [
        *(
            (name, "slca-plus", LOSSES)
            for name in ("imagenet-r-cil-10", "cars196-cil-10", "pilot-imagenet-r-b0-inc5")
        ),
        ("pilot-cub-b0-inc10", "slca", {"epochs": 50, "step_at": 0.8}),
        ("pilot-imagenet-r-b0-inc20", "slca-plus", {"epochs": 50}),
        ("imagenet-r-cil-10", "sd-lora", {"epochs": 20, "lr": 0.01}),
        ("imagenet-r-cil-10", "loda", {"lr": 0.02, "rank": 64, "margin": 0.1, "max_shift": 0.7}),
        ("imagenet-r-cil-10", "ease", {"lr": 0.05, "batch_size": 16, "weight_decay": 5e-3}),
        ("imagenet-r-cil-10", "aper", {"lr": 0.05, "batch_size": 24, "weight_decay": 5e-3}),
        ("imagenet-r-cil-10", "inflora", {"threshold": 0.98}),
        ("cub200-cil-10", "ease", {"lr": 0.008, "batch_size": 32, "other_weight": 0.05}),
        ("cub200-cil-10", "loda", {"margin": 0.1}),
        ("pilot-imagenet-a-b0-inc20", "sd-lora", {"lr": 0.01, "later_lr": 0.005, "milestones": [10, 15]}),
        ("pilot-omnibenchmark-b0-inc30", "ease", {"as_aper": True}),
        ("domainnet-dil-6", "loranpac", {"max_rank": 15_000, "kept_share": 0.25}),
        ("domainnet-dil-6", "s-iprompts", {"later_weight_decay": 2e-4, "schedule": "epoch-cosine"}),
        *(("pilot-imagenet-r-b0-inc5", method, {"memory_size": 4000}) for method in STORING),
        ("pilot-cub-b0-inc10", "finetune", {"lr": 0.001, "logits": "task"}),
        ("pilot-cub-b0-inc10", "l2p", {"prompt_start": [-1, 1], "clip_norm": 0, "prompt_position": True}),
        ("sketch345-cil-10", "slca", {"epochs": 50, "step_at": 0.8}),
    ],
)
def test_the_settings_that_differ_between_data_sets(benchmark, method, expected):
    found = resolved(method, benchmark)
    assert {key: found[key] for key in expected} == expected


def test_sketches_are_cropped_as_birds_are():
    assert find_benchmark("sketch345-cil-10").input == find_benchmark("cub200-cil-10").input


def test_the_recipes_for_other_backbones_and_a_users_own_come_first(tmp_path):
    assert resolved("slca", "cifar100-cil-10", "facebook/dinov2-small")["backbone_lr"] == 1e-6
    assert resolved("slca", "cifar100-cil-10", "facebook/dinov2-small")["epochs"] == 90
    mine = write(tmp_path / "mine.toml", 'extends = "imagenet-r-cil-10"\nrecipe = { epochs = 2 }')
    assert [
        (resolved(name, mine)["epochs"], resolved(name, mine)["batch_size"]) for name in ("slca", "ease")
    ] == [
        (2, 128),
        (2, 16),
    ]


@pytest.mark.parametrize(
    ("benchmark", "method", "note"),
    [
        ("cars196-cil-10", "ease", "ease: No settings are published for this data set, so it has those for"),
        ("cifar100-cil-10", "slda", "slda: Its authors give no settings for this data set"),
        ("cifar100-cil-10", "inflora", "inflora: The authors test on the whole image"),
        ("cifar100-cil-10", "sd-lora", "sd-lora: The authors start from weights that were also fine-tuned"),
    ],
)
def test_a_row_says_where_it_departs_from_its_authors(lab, benchmark, method, note):
    (result,) = lab.run("ncm").results
    (found,) = remarks_of(result, method, benchmark)
    assert found.startswith(note)


def remarks_of(result, method, benchmark, backbone=None, changed=None):
    config = resolved(method, benchmark, backbone) | (changed or {})
    fields = {"method": method, "benchmark": benchmark, "config": config, "changed_settings": changed or {}}
    (ranking,) = rank([result.model_copy(update=fields)])
    return remarks(ranking)


def test_a_row_names_the_settings_that_a_backbones_recipe_replaced_but_not_its_users_changes(lab):
    (result,) = lab.run("ncm").results
    (found,) = remarks_of(result, "ease", "cifar100-cil-10", "vit-b16-mocov3")
    assert found == "ease: It has epochs=90, where its source has epochs=20 for a supervised ViT-B/16."
    assert remarks_of(result, "ease", "cifar100-cil-10", changed={"epochs": 3}) == []


def test_a_row_of_a_users_benchmark_has_the_notes_too(lab):
    write(lab.benchmark, 'authors_settings = "cars196"\n' + lab.benchmark.read_text())
    (ranking,) = rank(lab.run("slda").results)
    (found,) = remarks(ranking)
    assert found.startswith("slda: Its authors give no settings for this data set")


def test_a_dry_run_gives_the_source_of_the_settings_and_what_stands_in(cli):
    lines = cli("run --method ease --benchmark cars196-cil-10 --no-reference --dry-run").out.splitlines()
    source, note = (line.strip() for line in lines if line.startswith("    "))
    assert f"github.com/{tables('authors')['ease']['repository']} at " in source
    assert note.startswith("No settings are published for this data set, so it has those for CIFAR-100")


@pytest.fixture
def groups(monkeypatch):
    """The first parameter group at each step."""
    seen, step = [], Stepper.step

    def recording(self, *given, **named):
        seen.append(dict(self.optimizer.param_groups[0]))
        return step(self, *given, **named)

    monkeypatch.setattr(Stepper, "step", recording)
    return seen


def test_sd_loras_milestones_are_those_of_torchs_scheduler(lab, groups):
    settings = {"lr": 0.01, "later_lr": 0.005, "milestones": "1,3", "milestone_factor": 0.05}
    lab.trained("sd-lora", 2, backbone="tiny-vit", epochs=4, batch_size=64, **settings)
    expected = []
    for rate in (0.01, 0.005):
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=rate)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.05)
        for _ in range(4):
            expected += scheduler.get_last_lr()
            optimizer.step()
            scheduler.step()
    assert [group["lr"] for group in groups] == pytest.approx(expected)


@pytest.mark.parametrize("method", ["finetune", "icarl", "s-iprompts"])
def test_later_tasks_can_have_another_weight_decay(lab, groups, method):
    lab.trained(method, backbone="tiny-vit", epochs=1, batch_size=64, later_weight_decay=2e-4)
    assert [group["weight_decay"] for group in groups] == [5e-4, 2e-4, 2e-4]


def test_ease_as_aper_adapts_once_and_predicts_by_one_cosine_over_both_features(lab):
    ease = lab.trained("ease", backbone="tiny-vit", as_aper=True, lr=0.5)
    aper = lab.start("aper", backbone="tiny-vit", lr=0.5)
    (adapted,) = ease.method.subspaces
    aper.method.adapted.load_state_dict(adapted.state_dict())
    aper.method.adapted.adapt_to = lambda *_: None
    for index in range(3):
        aper.learn(index)
    images = held_out_inputs(ease)
    torch.testing.assert_close(ease.method(images), aper.method(images))


def test_l2p_can_start_and_place_its_prompts_as_pilot_does(lab):
    placed, plain = (
        lab.start("l2p", backbone="tiny-vit", prompt_start="-1,1", prompt_position=choice)
        for choice in (True, False)
    )
    assert -1 <= placed.method.keys.min() < -0.9 < 0.9 < placed.method.prompts.max() <= 1
    plain.method.prompts.data += plain.method.vit.pos_embed[0, 0]
    images = held_out_inputs(plain)
    torch.testing.assert_close(placed.method.embed(images), plain.method.embed(images))
