import re
import time
from dataclasses import replace
from pathlib import Path

import pytest
import timm
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save

from clbench.backbones.catalog import BACKBONES
from clbench.backbones.locate import locate_backbone
from clbench.backbones.store import published_file
from clbench.errors import InputError, MissingError
from support.checkpoints import perturbed, write_transformers_folder


@pytest.mark.parametrize("name", [name for name, info in BACKBONES.items() if info.origin != "seed"])
def test_missing_weights_say_how_to_get_them_without_asking_the_network(name, hub):
    with pytest.raises(MissingError, match=r"clbench data fetch|with a browser"):
        locate_backbone(name, download=False)
    assert hub.requests == []


def test_timm_weights_are_fetched_once(hub):
    state = perturbed(timm.create_model("test_resnet"))
    hub.files["/timm/test_resnet.r160_in1k/resolve/main/model.safetensors"] = save(state)
    locate_backbone("test_resnet", download=True)
    hub.requests.clear()
    for download in (True, False):
        net = locate_backbone("test_resnet", download=download).build(32, pretrained=True).net
        assert torch.equal(net.bn1.running_var, state["bn1.running_var"])
    assert hub.requests == []


def test_a_repository_with_only_a_bin_file_and_no_preprocessor_then_works_offline(hub, tmp_path):
    write_transformers_folder(tmp_path / "model", as_bin=True)
    for name in ("config.json", "pytorch_model.bin"):
        hub.files[f"/org/vit/resolve/main/{name}"] = (tmp_path / "model" / name).read_bytes()
    fetched = locate_backbone("org/vit", download=True)
    hub.requests.clear()
    assert locate_backbone("org/vit", download=False).location == fetched.location
    assert hub.requests == []


def test_an_unknown_repository_is_reported(hub):
    with pytest.raises(MissingError, match="Check the name"):
        locate_backbone("org/absent", download=True)


def test_an_unreachable_hub_fails_quickly_with_instructions(hub, silent_url, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", silent_url)
    started = time.monotonic()
    with pytest.raises(MissingError, match=r"out of reach.*models--timm--resnet50\.tv_in1k"):
        locate_backbone("resnet50-supervised", download=True)
    assert time.monotonic() - started < 3


def test_a_timm_model_without_weights_is_never_random_in_silence(hub):
    untrained = next(name for name in timm.list_models("resnet*") if not timm.is_model_pretrained(name))
    with pytest.raises(InputError, match=rf"{untrained}\.random"):
        locate_backbone(untrained, download=True)


def test_published_checkpoints_are_fetched_into_the_weights_folder(hub):
    hub.files["/w.pkl"] = b"weights"
    info = replace(BACKBONES["resnet50-byol"], address=f"{hub.url}/w.pkl")
    path = published_file(info, info.address, info.file_name, download=True)
    assert path.read_bytes() == b"weights"
    assert published_file(info, info.address, info.file_name, download=False) == path


def test_a_manual_checkpoint_is_found_where_the_message_says(hub):
    with pytest.raises(MissingError, match=r"drive\.google\.com") as failure:
        locate_backbone("resnet50-relicv2", download=True)
    path = Path(re.search(r"save it as (.+?), or", str(failure.value))[1])
    path.parent.mkdir(parents=True)
    path.write_bytes(b"\x80\x02}.")
    source = locate_backbone("resnet50-relicv2", download=False)
    assert (source.location, source.architecture, source.mean[0]) == (str(path), "resnet50", 0.485)


def test_real_resnet18_gives_timms_features():
    try:
        source = locate_backbone("resnet18.a1_in1k", download=True)
    except MissingError as error:
        pytest.skip(str(error))
    classifier = timm.create_model("resnet18").eval()
    classifier.load_state_dict(load_file(source.location))
    images = torch.rand(2, 3, 64, 64)
    features = source.build(64, pretrained=True).eval()(images)
    torch.testing.assert_close(classifier.fc(features), classifier(images))
