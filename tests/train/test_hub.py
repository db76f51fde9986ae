"""The real hub client, against a server on loopback that answers as the hub does."""

import functools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

from drawbar.train import hub
from tests.train.support import fatal

COMMIT = "a" * 40
SETTINGS = ["additional_chat_templates/tool_use.jinja", "chat_template.jinja", "config.json"]
FILES = [*SETTINGS, "model.safetensors", "onnx/config.json"]


class Refusing(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.authorizations.add(self.headers["Authorization"])
        status, code = self.server.answer
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


class Serving(Refusing):
    def do_HEAD(self):
        name = self.path.partition(f"/resolve/{COMMIT}/")[2]
        if "/tree/" in self.path:
            reply = [{"type": "file", "path": each, "size": len(each), "oid": COMMIT} for each in FILES]
        else:
            reply = {"id": "org/model", "sha": COMMIT, "siblings": [{"rfilename": each} for each in FILES]}
        body = (name or json.dumps(reply)).encode()
        self.send_response(200)
        for header, value in {"Content-Length": len(body), "ETag": COMMIT, "X-Repo-Commit": COMMIT}.items():
            self.send_header(header, str(value))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        server.authorizations = set()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        download = functools.partial(huggingface_hub.snapshot_download, endpoint=endpoint)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ((403, "GatedRepo"), "needs HF_TOKEN"),
        ((404, "RepoNotFound"), "org/model is neither a folder nor a model"),
        ((404, "RevisionNotFound"), "org/model has no revision v9"),
    ],
)
def test_a_model_that_the_hub_refuses_is_fatal(server, tmp_path, answer, expected):
    server.answer = answer
    message = fatal("ModelNotFound", hub.fetch, "org/model", "v9", hub.SETTINGS, tmp_path)
    assert expected in message and "hf_test" not in message
    assert server.authorizations == {"Bearer hf_test"}


def test_a_hub_that_is_down_is_left_to_a_restart_and_nothing_is_cached(server, tmp_path):
    server.answer = 501, ""
    with pytest.raises(OSError, match="501"):
        hub.fetch("org/model", None, hub.SETTINGS, tmp_path)
    assert not [entry for entry in tmp_path.iterdir() if entry.is_dir()]


@pytest.mark.parametrize("name", ["absent", "a\0b", "a\ud800b"], ids=ascii)
def test_a_missing_folder_is_not_asked_of_the_hub(server, tmp_path, name):
    assert "not a folder" in fatal(
        "ModelNotFound", hub.fetch, f"{tmp_path}/{name}", None, hub.SETTINGS, tmp_path
    )
    assert not server.authorizations


def test_the_settings_include_every_chat_template_and_nothing_else_from_folders(server, tmp_path):
    server.RequestHandlerClass = Serving
    folder = hub.fetch("org/model", None, hub.SETTINGS, tmp_path)
    assert sorted(str(path.relative_to(folder)) for path in folder.rglob("*.*")) == SETTINGS
