"""Downloads, from a server on this machine and from a local folder in the Hub's form."""

import hashlib
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from clbench.data import locate
from clbench.data.hub import HubCopy
from clbench.data.locate import locate_dataset, source_of
from clbench.data.web import WebFile, WebFiles
from clbench.errors import MissingError
from support import data_layouts as layouts
from support.data_images import labelled, loaded, put
from support.data_layouts import content_of

ARCHIVE = "cifar-100-python.tar.gz"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(self.server.status)
        self.end_headers()

    def do_GET(self):
        server = self.server
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.starts.append(start)
        start = start if server.resumes else 0
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(server.content) - start))
        self.end_headers()
        self.wfile.write(server.content[start : server.break_at])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("served")
    layouts.packed(layouts.cifar_pickles, {ARCHIVE: ["cifar-100-python"]})(content_of("cifar100"), folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content, server.starts = (folder / ARCHIVE).read_bytes(), []
        server.break_at, server.resumes, server.status = None, True, 200
        address = f"http://127.0.0.1:{server.server_port}"
        server.file = WebFile(f"{address}/{ARCHIVE}", hashlib.sha256(server.content).hexdigest())
        monkeypatch.setenv("HF_ENDPOINT", address)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for variable in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"):
            monkeypatch.delenv(variable, raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def download(monkeypatch, tmp_path):
    """Locate a data set with its real remotes replaced."""

    def download(name, *remotes):
        monkeypatch.setattr(locate, "source_of", lambda _: replace(source_of(name), remotes=remotes))
        return locate_dataset(name, tmp_path / "root", download=True)

    return download


@pytest.fixture
def local_hub(server, tmp_path, monkeypatch):
    """A data set's own Hub remote, pointed at a local folder."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)

    def local_hub(name, write):
        write(content_of(name), tmp_path / "repository")
        remote = next(remote for remote in source_of(name).remotes if isinstance(remote, HubCopy))
        return replace(remote, repository=str(tmp_path / "repository"), revision=None)

    return local_hub


def test_two_callers_share_one_download_and_later_ones_need_none(server, download, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        copies = list(pool.map(lambda _: download("cifar100", WebFiles([server.file])), range(2)))
    copies.append(locate_dataset("cifar100", tmp_path / "root", download=False))

    assert server.starts == [0]
    assert (tmp_path / "root" / "cifar100" / ARCHIVE).read_bytes() == server.content
    assert all(loaded(copy.load("test", 32)) == labelled(content_of("cifar100").test) for copy in copies)


def test_a_local_copy_comes_before_the_network(server, download, tmp_path):
    layouts.cifar_hub(content_of("cifar100"), tmp_path / "root" / "mine")
    assert "mine" in download("cifar100", WebFiles([server.file])).location
    assert server.starts == []


@pytest.mark.parametrize("resumes", [True, False])
def test_a_broken_download_continues(resumes, server, download, tmp_path):
    server.break_at = 1000
    with pytest.raises(MissingError, match="connection closed"):
        download("cifar100", WebFiles([server.file]))
    assert not (tmp_path / "root" / "cifar100").exists()

    server.break_at, server.resumes = None, resumes
    assert download("cifar100", WebFiles([server.file])).count("train") == 100
    assert server.starts == [0, 1000]


def test_a_wrong_checksum_leaves_nothing_and_the_next_remote_is_tried(server, download, tmp_path, caplog):
    wrong = WebFiles([WebFile(f"{server.file.url}?mirror", "0" * 32, "md5")])
    with pytest.raises(MissingError, match="md5 checksum"):
        download("cifar100", wrong)
    assert not list(tmp_path.rglob(f"*{ARCHIVE}*"))

    assert download("cifar100", wrong, WebFiles([server.file])).count("test") == 100
    assert "md5 checksum" in caplog.text


@pytest.mark.parametrize("obstacle", ["read-only root", "occupied folder"])
def test_the_users_folders_are_left_alone(obstacle, server, download, tmp_path):
    root = tmp_path / "root"
    put(root / ("cifar100" if obstacle == "occupied folder" else "") / "notes.txt", "mine")
    root.chmod(0o555 if obstacle == "read-only root" else 0o755)
    before = sorted(root.rglob("*"))

    download("cifar100", WebFiles([server.file]))

    assert sorted(root.rglob("*")) == before
    assert locate_dataset("cifar100", root, download=False).count("train") == 100


@pytest.mark.parametrize("network", ["refuses", "is silent", "is switched off"])
def test_offline_fails_quickly_with_instructions(network, download, monkeypatch, tmp_path):
    monkeypatch.setattr("clbench.download.ANSWER_SECONDS", 0.2)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if network != "refuses":
            port.listen()
        monkeypatch.setenv("HF_HUB_OFFLINE", "1" if network == "is switched off" else "0")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{port.getsockname()[1]}")
        started = time.monotonic()
        with pytest.raises(MissingError, match=r"(?s)(no connection|OFFLINE is set).*rickyyyyyyy"):
            download("cars196", replace(source_of("cars196").remotes[0], repository=str(tmp_path)))
    assert time.monotonic() - started < 3


def test_a_proxy_without_a_network_counts_as_offline(server, download):
    server.status = 502
    with pytest.raises(MissingError, match="no connection"):
        download("cifar100", WebFiles([server.file]))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("cifar100", layouts.cifar_hub),
        ("tinyimagenet", layouts.tiny_hub),
        ("imagenet", layouts.imagenet_hub),
        ("imagenet-r", layouts.imagenet_r_hub),
        ("cub200", layouts.hub_files),
        ("cars196", layouts.cars_hub),
        ("sketch345", layouts.sketch_hub),
    ],
)
def test_the_hub_path_through_the_datasets_library(name, write, local_hub, download, tmp_path):
    dataset, content = download(name, local_hub(name, write)), content_of(name)
    train, test = loaded(dataset.load("train", 32)), loaded(dataset.load("test", 32))

    assert dataset.location == f"Parquet files in {tmp_path / 'root' / name}"
    assert sorted(train + test) == labelled(content.train + content.test)
    assert name == "imagenet-r" or test == labelled(content.test)


def test_a_hub_copy_with_other_columns_is_refused(local_hub, download):
    with pytest.raises(MissingError, match=r"should have the columns \['img', 'fine_label'\]"):
        download("cifar100", local_hub("cifar100", layouts.hub_files))


def test_a_hub_copy_with_other_classes_is_refused(local_hub, download, tmp_path):
    remote = local_hub("cub200", lambda _, folder: layouts.hub_files(content_of("cifar100"), folder))
    with pytest.raises(MissingError, match="not those of cub200"):
        download("cub200", remote)
    assert not (tmp_path / "root" / "cub200").exists()
