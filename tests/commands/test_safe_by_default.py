"""Under default settings, nothing private is published and no stranger's code runs."""

import shutil
from pathlib import Path

import pytest
import torch

import clbench
from clbench.learning.state import load_tree, save_tree, tensors_in
from support.datasets import write_class_folders
from support.runs import write

SMALL = {"backbone": "tiny-resnet", "seeds": 1993, "reference": False, "tasks": 1, "device": "cpu"}
PLUGIN = """
    from pathlib import Path

    from clbench.methods.ncm import NearestClassMean

    Path("ran").touch()

    class Mine(NearestClassMean):
        pass
"""


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = write_class_folders(tmp_path / "my home" / "photos", ["anna", "bert"], 6, 3)
    next((data / "test/anna").iterdir()).rename(data / "test/bert/passport.png")
    return data


def contents(folder):
    return b"".join(path.read_bytes() for path in Path(folder).rglob("*.*") if "plotly" not in path.name)


def test_a_site_holds_own_pictures_names_and_paths_only_on_request(photos, cli, tmp_path):
    plugin = write(tmp_path / "my home" / "mine.py", PLUGIN)
    failing = write(
        plugin.with_name("failing.py"), PLUGIN.replace("pass", "def learn(self, _): open(__file__ + 'x')")
    )
    clbench.run([plugin, failing], data=photos, out=tmp_path / "runs", **SMALL)
    write(tmp_path / "runs" / "broken" / "result.json", "{")
    cli(f"leaderboard {tmp_path / 'runs'}")
    private = (b"passport", b"data:image/jpeg", b"my home", str(tmp_path).encode())
    assert [word for word in private if word in contents("runs/site")] == []
    cli("leaderboard runs --own-data --out private")
    assert all(word in contents("private") for word in private)


def test_a_shared_model_holds_no_training_image_and_continuing_needs_their_file(photos):
    (folder,) = clbench.run("replay", data=photos, settings={"epochs": 1}, **SMALL).folders
    shared = Path(shutil.copy(folder / "model.safetensors", "."))
    assert not any(
        tensor.dtype == torch.uint8 and tensor.ndim == 3 for tensor in tensors_in(load_tree(shared))
    )
    image = photos / "test/bert/passport.png"
    assert torch.equal(clbench.load(shared).logits(image), clbench.load(folder).logits(image))

    later = write_class_folders("later", ["cleo", "dora"], 5, size=20)
    with pytest.raises(clbench.InputError, match=r"memory\.safetensors cannot be read"):
        clbench.run(continue_from=shared, data=later)
    assert clbench.run(continue_from=folder, data=later).results[0].cost.memory_images == 12 + 8


def test_a_model_that_predicts_from_its_stored_images_still_loads(photos):
    source = """
        from clbench.methods.replay import Replay

        class Mine(Replay):
            def forward(self, images):
                return super().forward(images) * len(self.memory)
    """
    (folder,) = clbench.run(
        write(Path("mine.py"), source), data=photos, settings={"epochs": 1}, **SMALL
    ).folders
    assert len(clbench.load(folder).method.memory) == 12


def test_a_plug_ins_model_holds_no_path(photos, tmp_path):
    (folder,) = clbench.run(write(tmp_path / "mine.py", PLUGIN), data=photos, **SMALL).folders
    assert str(tmp_path).encode() not in (folder / "model.safetensors").read_bytes()


def test_an_entry_holds_no_path_and_own_data_only_on_request(photos, cli, lab, tmp_path):
    cli(f"run --method ncm --data '{photos}' --tasks 1 --seeds 1993 --backbone tiny-resnet --no-reference")
    assert "--own-data packs them" in cli("submit runs --name first").err
    lab.run("ncm", data_root=tmp_path / "my home" / "data")
    assert cli("submit runs --name first").status == 0
    assert b"anna" not in contents("submissions")
    assert cli("submit runs --name second --own-data --benchmark own-photos-cil-1").status == 0
    assert b"anna" in contents("submissions")
    assert [word for word in (b"my home", str(tmp_path).encode()) if word in contents("submissions")] == []


@pytest.fixture
def strangers(photos, tmp_path, monkeypatch):
    """A run with a plug-in, made by a user with another home folder."""
    with monkeypatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path / "their home"))
        (folder,) = clbench.run(
            write(Path("theirs/mine.py"), PLUGIN + "    THEIRS = 1"), data=photos, **SMALL
        ).folders
    write_class_folders("later", ["cleo"], 5, size=20)
    Path("ran").unlink()
    return folder


@pytest.mark.parametrize("command", ["predict {} later", "run --continue-from {} --data later"])
def test_a_strangers_code_runs_only_with_trust_code(strangers, cli, command, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "home"))
    refused = cli(command.format(strangers))
    assert (refused.status, Path("ran").exists()) == (2, False)
    assert "--trust-code" in refused.err
    assert cli(f"{command.format(strangers)} --trust-code").status == 0


def test_ones_own_model_loads_wherever_it_lies_until_code_is_added(photos):
    (folder,) = clbench.run(write(Path("mine.py"), PLUGIN), data=photos, **SMALL).folders
    moved = shutil.move(folder, "moved")
    assert clbench.load(moved).classes == ["anna", "bert"]
    write(Path("moved/source/optional_library.py"), "")
    with pytest.raises(clbench.InputError, match="trust_code"):
        clbench.load(moved)


@pytest.mark.parametrize(
    "record", [{"name": "theirs/mine.py", "main": ""}, {"main": "../../../../../../theirs/mine.py"}]
)
def test_a_model_cannot_point_at_code_elsewhere(strangers, record):
    content = load_tree(strangers / "model.safetensors")
    content["card"]["method"] |= record | {"digests": {}}
    save_tree(strangers / "model.safetensors", content)
    with pytest.raises(clbench.InputError):
        clbench.load(strangers)
    assert not Path("ran").exists()


def test_a_model_cannot_name_a_function_that_is_no_layer(photos):
    (folder,) = clbench.run("ncm", data=photos, **SMALL).folders
    content = load_tree(folder / "model.safetensors")
    hook = ["_forward_pre_hooks", ["named", "clbench.cores:os.getcwd"], False]
    content["state"]["structure"]["nodes"]["built head"] = {"hooks": [hook]}
    save_tree(folder / "model.safetensors", content)
    with pytest.raises(clbench.InputError, match="which the method does not import"):
        clbench.load(folder)
