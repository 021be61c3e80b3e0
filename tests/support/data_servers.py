"""A file server on this machine that can be slow, drop connections and use TLS."""

import hashlib
import shutil
import ssl
import subprocess
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import StreamRequestHandler, ThreadingTCPServer

import pytest


class _Handler(BaseHTTPRequestHandler):
    def setup(self):
        time.sleep(self.server.delay)
        if self.server.tls:
            self.request = self.server.tls.wrap_socket(self.request, server_side=True)
        super().setup()

    def finish(self):
        super().finish()
        self.request.close()

    def do_HEAD(self):
        self._answer([], 0)

    def do_GET(self):
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.starts.append(start)
        self.wfile.write(self._answer(self.server.faults, start if self.server.resumes else 0))

    def _answer(self, faults, start):
        """A fault is "hang up", "stall", a status, or the slice of the body that gets through."""
        fault, content = faults.pop(0) if faults else None, self.server.content
        if fault == "stall":
            self.rfile.read(1)  # until the client gives up
        if fault in ("hang up", "stall"):
            return b""
        self.send_response(
            fault if isinstance(fault, int) else 416 if start >= len(content) else 206 if start else 200
        )
        self.send_header("Content-Length", str(len(content[start:])))
        self.send_header("X-Repo-Commit", "c" * 40)
        if self.server.version_header:
            self.send_header(self.server.version_header, hashlib.sha256(content).hexdigest())
        self.end_headers()
        return content[start:][fault if isinstance(fault, slice) else slice(None)]

    def log_message(self, *_):
        pass


@contextmanager
def serving(content, certificate=None):
    """Serve `content` at every path."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.content, server.starts, server.faults = content, [], []
        server.delay, server.resumes, server.version_header, server.tls = 0, True, "ETag", None
        server.handle_error = lambda *_: None  # clients hang up on purpose
        if certificate:
            server.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            server.tls.load_cert_chain(certificate, certificate.with_suffix(".key"))
        server.url = f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def socks_proxy(server):
    """The address of a SOCKS5 proxy that hands every connection to `server`, whatever was asked for."""

    class Handler(StreamRequestHandler):
        def handle(self):
            self.rfile.read(3)  # the greeting, with one way to log in
            self.wfile.write(b"\5\0")
            self.rfile.read(10)  # an IPv4 address and a port
            self.wfile.write(b"\5\0\0\1" + bytes(6))
            server.finish_request(self.request, self.client_address)

    with ThreadingTCPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"socks5://127.0.0.1:{proxy.server_address[1]}"
        finally:
            proxy.shutdown()


def use_as_hub(url, monkeypatch):
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
    # The oldest client that we allow has a copy of its own.
    monkeypatch.setattr("huggingface_hub.file_download.HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)


def self_signed(folder):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    path = folder / "certificate.pem"
    options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    options += " -addext subjectAltName=IP:127.0.0.1"
    command = ["openssl", "req", *options.split(), "-out", path, "-keyout", path.with_suffix(".key")]
    subprocess.run(command, check=True, capture_output=True)
    return path
