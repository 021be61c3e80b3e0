import hashlib
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants

from clbench import download
from support.data_servers import use_as_hub


class FileHandler(BaseHTTPRequestHandler):
    """Serves `server.files`, with the headers that the Hub's client looks for."""

    def do_HEAD(self):
        self.server.requests.append((self.command, self.path))
        body = self.server.files.get(self.path)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if self.server.resumes else 0
        if start:
            body = body[start:]
            self.send_response(206 if body else 416)
        else:
            self.send_response(404 if body is None else 200)
        headers = {"X-Repo-Commit": "c" * 40, "Content-Length": len(body or b"")}
        if body is None:
            known_repo = any(path.startswith(self.path.rpartition("/")[0]) for path in self.server.files)
            headers["X-Error-Code"] = "EntryNotFound" if known_repo else "RepoNotFound"
        else:
            headers["ETag"] = hashlib.sha256(body).hexdigest()
        for name, value in (headers | self.server.extra_headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        return body or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(download, "RETRY_PAUSES", (0, 0, 0))


@pytest.fixture
def server(no_proxies):
    with ThreadingHTTPServer(("127.0.0.1", 0), FileHandler) as server:
        server.files, server.requests, server.extra_headers = {}, [], {}
        server.resumes = True
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def silent_url(no_proxies, monkeypatch):
    """A server that accepts connections and never answers."""
    monkeypatch.setattr(download, "STALL_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    """Empty caches, and `server` in place of the Hub."""
    monkeypatch.setenv("CLBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CLBENCH_DATA", str(tmp_path / "data"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    use_as_hub(server.url, monkeypatch)
    return server
