"""Run the real Hub client against a loopback server that returns the Hub's error responses."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import HfApi, constants

from harness.cli import main
from harness.errors import HarnessError
from harness.runtime.hub import wrap_hub_errors
from tests.support.servers import find_closed_port

PERMISSION_MESSAGE = 'You don\'t have the rights to create a dataset under the namespace "lab"'


class HubHandler(BaseHTTPRequestHandler):
    """`server.rejections` maps a URL path suffix to the HTTP status, reason and error code of its response."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = f"http://127.0.0.1:{self.server.server_port}/datasets/lab/dots"
        status, headers = 200, {}
        body = [] if "/tree/" in self.path else {"id": "lab/dots", "private": True, "url": url}
        for path_suffix, (error_status, reason, error_code) in self.server.rejections.items():
            if self.path.split("?")[0].endswith(path_suffix):
                status = error_status
                body = {"error": reason}
                headers = {"X-Error-Message": reason, "X-Error-Code": error_code}
        body_bytes = json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body_bytes), "Content-Type": "application/json"}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body_bytes)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def rejections(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.rejections = {}
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_made_up")
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server.rejections
        server.shutdown()


@pytest.mark.parametrize(
    "rejection_by_suffix",
    [
        {"/lab/dots": (404, "Repository not found", "RepoNotFound"), "/repos/create": (403, PERMISSION_MESSAGE, "")},
        {
            "/repos/create": (403, PERMISSION_MESSAGE, ""),
            "/preupload/main": (403, "You must use a write token to upload", ""),
        },
        {"": (401, "Invalid username or password", "")},
        {"/preupload/main": (401, "Your token has expired", "")},
        {"/preupload/main": (402, "Private storage limit reached", "")},
        {"/repos/create": (400, "This name is reserved", "")},
    ],
)
def test_publish_error_includes_the_server_reason(rejections, small_demo, capsys, rejection_by_suffix):
    rejections.update(rejection_by_suffix)
    status, reason, _ = list(rejection_by_suffix.values())[-1]
    assert main(["publish", "lab/dots", "--dataset", str(small_demo)]) == 1
    message = capsys.readouterr().err.splitlines()[-1]
    assert f"HTTP {status}: {reason}" in message and "spelling" not in message and "gated" not in message
    assert ("token with write access" in message) == (status in (401, 403))


def test_publish_without_a_network_reports_an_upload_error(rejections, small_demo, capsys, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{find_closed_port()}")
    assert main(["publish", "lab/dots", "--dataset", str(small_demo)]) == 1
    assert "The upload to lab/dots failed: ConnectError" in capsys.readouterr().err


@pytest.mark.parametrize(
    "rejection",
    [
        (403, "Your request is awaiting a review", "GatedRepo"),
        (403, "Access to this resource is disabled", ""),
        (401, "Invalid credentials in Authorization header", ""),
        (429, "You have been rate limited", ""),
    ],
)
def test_read_error_includes_the_server_reason(rejections, rejection):
    rejections[""] = rejection
    with pytest.raises(HarnessError, match=rejection[1]) as exception_info, wrap_hub_errors("lab/dots", "dataset"):
        HfApi().dataset_info("lab/dots")
    assert "spelling" not in str(exception_info.value)
