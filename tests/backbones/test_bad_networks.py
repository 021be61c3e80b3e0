"""Dropped connections, slow servers and certificates, for plain downloads and for the Hub."""

import hashlib
import socket
import ssl
import threading
import time
import urllib.request
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from clbench import download
from clbench.backbones.catalog import BACKBONES
from clbench.backbones.store import hub_file
from clbench.download import download_file
from clbench.errors import MissingError
from support.data_servers import self_signed, serving

BODY = bytes(range(251)) * 40
CHECKSUM = hashlib.sha256(BODY).hexdigest()


@pytest.fixture
def flaky():
    with serving(BODY) as server:
        yield server


@pytest.fixture
def secure(tmp_path, monkeypatch):
    monkeypatch.setattr(urllib.request, "_opener", None)  # it may remember whom to trust
    certificate = self_signed(tmp_path)
    with serving(BODY, certificate) as server:
        server.certificate = certificate
        yield server


@pytest.fixture
def from_hub(hub, monkeypatch):
    def from_hub(server):
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/{filename}")
        return hub_file(BACKBONES["resnet50-supervised"], "org/net", ["weights"], download=True).read_bytes()

    return from_hub


@pytest.mark.parametrize(
    ("checksum", "version_header", "starts"),
    [
        (CHECKSUM, None, [0, 1000]),
        (None, "ETag", [0, 1000]),
        (None, "Last-Modified", [0, 1000]),
        (None, None, [0, 0]),
    ],
)
def test_a_dropped_connection_resumes_where_that_is_safe(checksum, version_header, starts, flaky, tmp_path):
    flaky.faults, flaky.version_header = [slice(1000)], version_header
    assert download_file(flaky.url, tmp_path / "f", checksum=checksum).read_bytes() == BODY
    assert flaky.starts == starts


@pytest.mark.parametrize("fault", ["hang up", 503])
def test_passing_faults_are_retried(fault, flaky, tmp_path):
    flaky.head_faults, flaky.faults = [fault], [fault, fault]
    assert download_file(flaky.url, tmp_path / "f").read_bytes() == BODY


def test_retries_go_on_only_while_they_gain_something(flaky, tmp_path):
    flaky.faults = [slice(500)] * 15
    assert download_file(flaky.url, tmp_path / "f").read_bytes() == BODY

    flaky.faults, flaky.resumes = [slice(500)] * 15, False
    with pytest.raises(MissingError, match=r"connection closed.*again"):
        download_file(flaky.url, tmp_path / "g")


def test_a_refusal_is_not_retried(flaky, tmp_path):
    flaky.faults = [403]
    with pytest.raises(MissingError, match="403"):
        download_file(flaky.url, tmp_path / "f")


@pytest.mark.parametrize(
    ("later", "starts"), [(BODY, [1000]), (BODY[::-1], [1000, 0]), (b"short", [1000, 0])], ids=range(3)
)
def test_a_later_call_never_joins_two_versions_of_a_file(later, starts, flaky, tmp_path):
    flaky.faults = [slice(1000), 403]
    with pytest.raises(MissingError):
        download_file(flaky.url, tmp_path / "f")
    flaky.content, flaky.starts = later, []
    assert download_file(flaky.url, tmp_path / "f").read_bytes() == later
    assert flaky.starts == starts


def test_a_stalled_transfer_is_named(flaky, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "STALL_SECONDS", 0.02)
    flaky.delay = 0.2
    with pytest.raises(MissingError, match="stopped answering"):
        download_file(flaky.url, tmp_path / "f")


def test_a_rejected_certificate_is_named_and_the_advice_works(secure, from_hub, tmp_path, monkeypatch):
    for fetch in (lambda: download_file(secure.url, tmp_path / "f"), lambda: from_hub(secure)):
        with pytest.raises(MissingError, match=r"certificate was rejected.*signed.*SSL_CERT_FILE") as failure:
            fetch()
        assert "offline" not in str(failure.value).replace(str(tmp_path), "").lower()

    monkeypatch.setenv("SSL_CERT_FILE", str(secure.certificate))
    assert download_file(secure.url, tmp_path / "f").read_bytes() == BODY


def test_the_hubs_client_has_the_last_word_on_certificates(secure, monkeypatch):
    monkeypatch.setattr("huggingface_hub.get_session", lambda: SimpleNamespace(head=lambda *_, **__: None))
    download.require_hub(secure.url)


def test_a_certificate_that_only_the_hubs_client_rejects_is_named(flaky, from_hub, monkeypatch):
    def reject(*_, **__):
        raise RuntimeError("Check your connection.") from ssl.SSLCertVerificationError("expired")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", reject)
    with pytest.raises(MissingError, match=r"certificate was rejected.*expired"):
        from_hub(flaky)


@pytest.mark.parametrize("tls", [False, True])
def test_a_slow_server_is_waited_for(tls, flaky, secure, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "ANSWER_SECONDS", 0.3)
    monkeypatch.setenv("SSL_CERT_FILE", str(secure.certificate))
    server = secure if tls else flaky
    server.delay = 0.4
    assert download_file(server.url, tmp_path / "f").read_bytes() == BODY


def test_a_slow_hub_is_waited_for(flaky, from_hub, monkeypatch):
    monkeypatch.setattr(download, "ANSWER_SECONDS", 0.3)
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(constants, name, 0.1)
    flaky.delay = 0.4
    assert from_hub(flaky) == BODY


def test_the_hubs_client_resumes(flaky, from_hub, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    flaky.faults = [slice(1000)]
    assert from_hub(flaky) == BODY


@pytest.mark.parametrize("hangs", [False, True])
def test_offline_fails_without_patience_or_retries(hangs, tmp_path, monkeypatch):
    over, look_ups = threading.Event(), []

    def look_up(*_):
        look_ups.append(over.wait(10 if hangs else 0))
        raise socket.gaierror("no name server")

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(download, "ANSWER_SECONDS", 0.3)
    started = time.monotonic()
    with pytest.raises(MissingError, match=r"no connection to 127\.0\.0\.1.*offline"):
        download_file("http://127.0.0.1/f", tmp_path / "f")
    assert time.monotonic() - started < 1.5
    assert len(look_ups) <= 1
    over.set()
