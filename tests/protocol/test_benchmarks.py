import pytest

from clbench import Recipe, from_recipe
from clbench.errors import InputError
from clbench.methods.slca import SLCA
from clbench.protocol.registry import benchmarks, find_benchmark, find_suite, own_data_benchmark, suites
from clbench.protocol.settings import resolve
from support.runs import TINY_TOML, write


def slca_config(benchmark, pretraining="supervised"):
    return resolve(SLCA.Config, find_benchmark(benchmark).recipe_for("slca", "vit", pretraining), {})


@pytest.mark.parametrize(
    ("name", "epochs", "step", "tau"),
    [
        ("cifar100-cil-10", 20, 18, 0.1),
        ("imagenet-r-cil-10", 50, 40, 0.1),
        ("cub200-cil-10", 50, 40, 0.1),
        ("cars196-cil-10", 50, 40, 0.05),
    ],
)
def test_the_recipes_of_the_slca_authors(name, epochs, step, tau):
    config, moco = slca_config(name), slca_config(name, "self-supervised")
    assert (config.epochs, round(config.step_at * config.epochs), config.align.tau) == (epochs, step, tau)
    assert (config.backbone_lr, config.head_lr, config.batch_size, config.fresh_norm) == (
        1e-4,
        1e-2,
        128,
        True,
    )
    assert (moco.epochs, round(moco.step_at * moco.epochs)) == (90, 80)


def test_the_fresh_norm_is_off_outside_the_papers_suite():
    assert not any(slca_config(find_suite(suite)[0]).fresh_norm for suite in ("demo", "lite", "lite-vit"))


def test_every_suite_holds_registered_benchmarks():
    assert {name for suite in suites().values() for name in suite.benchmarks} < benchmarks().keys()


def test_set_wins_over_the_methods_default_which_wins_over_the_recipe():
    class Config(Recipe):
        epochs: int = 7
        batch_size: int = 9
        width: int = from_recipe(1)

    config = resolve(Config, {"epochs": 2, "batch_size": 3, "head_lr": 0.5, "width": 4}, {"batch_size": "5"})
    assert (config.epochs, config.batch_size, config.head_lr, config.width) == (7, 5, 0.5, 4)


@pytest.mark.parametrize("value", ["0", "-1", "1.5", "many", "nan"])
def test_a_bad_value_names_its_key(value):
    with pytest.raises(InputError, match=f"Bad setting align.epochs='{value}'"):
        resolve(SLCA.Config, {}, {"align.epochs": value})


def test_only_an_override_that_changes_something_counts():
    benchmark, changed = find_benchmark("cifar100-cil-10").overridden({"image_size": "32", "tasks": "10"})
    assert changed == {"image_size": 32}
    assert benchmark.input.image_size == 32


def test_own_data_takes_its_recipe_from_the_backbone(tmp_path):
    benchmark = own_data_benchmark(tmp_path / "my photos", 5)
    architectures = ("resnet18", "vit_base_patch16_224", "vit_small_patch14_dinov2")
    rates = [benchmark.recipe_for("slca", name, "supervised")["backbone_lr"] for name in architectures]
    assert (benchmark.name, rates) == ("own-my-photos-cil-5", [1e-3, 1e-4, 1e-6])


def test_a_file_extends_a_benchmark_and_its_own_recipe_wins(tmp_path):
    text = 'extends = "cars196-cil-10"\ntasks = 4\nrecipe.epochs = 3'
    benchmark = find_benchmark(write(tmp_path / "mine.toml", text))
    config = slca_config(benchmark, "self-supervised")
    assert (benchmark.name, benchmark.dataset, benchmark.tasks) == ("mine", "cars196", 4)
    assert (config.epochs, config.align.tau) == (3, 0.05)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows_editors(encoding, tmp_path):
    (tmp_path / "saved.toml").write_bytes(TINY_TOML.replace("\n", "\r\n").encode(encoding))
    assert find_benchmark(tmp_path / "saved.toml") == find_benchmark(
        write(tmp_path / "plain.toml", TINY_TOML)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('dataset = "digits"\ntask = 5', "Did you mean 'tasks'"),
        ('dataset = "digits"\ntasks = 5\nrecipe.epoch = 1', "Did you mean 'epochs'"),
        ('dataset = "digits"\ntasks = 5\ninput.imagesize = 8', "Did you mean 'image_size'"),
        ('dataset = "cifar-100"\ntasks = 5', "Did you mean 'cifar100'"),
        ('dataset = "digits"\ntasks = 0', "Bad key tasks=0"),
        ('extends = "digits-cil-5"\nname = "cifar100-cil-10"', "built-in benchmark's"),
        ('extends = "digits-cil-5"\nname = "../up"', "Bad key name"),
        ("dataset = digits", "not valid TOML"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(text, message, tmp_path):
    with pytest.raises(InputError, match=message) as refusal:
        find_benchmark(write(tmp_path / "bad.toml", text))
    assert "bad.toml" in str(refusal.value)


def test_a_files_weights_lie_beside_it_and_its_scratch_recipe_counts_as_untried(tmp_path):
    weights = write(tmp_path / "sub" / "w.pth", "")
    text = 'extends = "digits-cil-5"\nbackbone = "resnet18=w.pth"\nscratch.lr = 1e-9'
    benchmark = find_benchmark(write(tmp_path / "sub" / "mine.toml", text))
    assert (benchmark.backbone, benchmark.scratch_tried) == (f"resnet18={weights}", False)
