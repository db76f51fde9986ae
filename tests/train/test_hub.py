"""The real hub client, against a server on loopback that answers as the hub does."""

import errno
import functools
import hashlib
import json
import os
import re
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import huggingface_hub
import pytest

from drawbar.train import hub, hub_errors
from drawbar.train.weight_files import weight_files
from tests.train.support import fatal

TAGGED = "9" * 40
SETTINGS = ["additional_chat_templates/tool_use.jinja", "chat_template.jinja", "config.json"]
SHARDS = [f"model-{number}.safetensors" for number in range(3)]
FILES = [*SETTINGS, *SHARDS, "onnx/config.json", "onnx/model.safetensors"]


def listed(name, content):
    lfs = {"size": len(content), "oid": hashlib.sha256(content).hexdigest(), "pointerSize": 134}
    entry = {"type": "file", "path": name, "size": len(content), "oid": "0" * 40}
    return entry | {"lfs": lfs} if name.endswith(".safetensors") else entry


class Refusing(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.authorizations.add(self.headers["Authorization"])
        status, code = self.server.answer
        self.send_response(status)
        self.send_header("X-Error-Message" if " " in code else "X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


class Serving(Refusing):
    """A file holds its name and its commit."""

    def content(self, name, commit):
        return (self.server.files.get(name) or name + commit).encode()

    def do_HEAD(self):
        named = re.search("[0-9a-f]{40}", self.path.replace("/v9", TAGGED))
        commit = named[0] if named else self.server.commit
        name = unquote(self.path).replace("/main/", f"/{commit}/").partition(f"/resolve/{commit}/")[2]
        if "/tree/" in self.path:
            reply = [listed(each, self.content(each, commit)) for each in self.server.files]
        else:
            reply = {"id": "org/model", "sha": commit}
        body = self.server.spoil(name, self.content(name, commit) if name else json.dumps(reply).encode())
        self.send_response(501 if name in self.server.failing else 200)
        tag = hashlib.sha256(body).hexdigest()
        for header, value in {"Content-Length": len(body), "ETag": tag, "X-Repo-Commit": commit}.items():
            self.send_header(header, str(value))
        self.end_headers()
        return body

    def do_GET(self):
        self.server.sent += [name for name in FILES if self.path.endswith(f"{self.server.commit}/{name}")]
        self.wfile.write(Serving.do_HEAD(self))


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        server.authorizations, server.commit, server.failing, server.sent = set(), "a" * 40, [], []
        server.files, server.spoil = dict.fromkeys(FILES), lambda _, body: body
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(huggingface_hub, "HfApi", functools.partial(huggingface_hub.HfApi, endpoint))
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ((403, "GatedRepo"), "needs a valid HF_TOKEN"),
        ((404, "RepoNotFound"), "org/model is neither a folder nor a model"),
        ((404, "RevisionNotFound"), "org/model has no revision v9"),
        ((401, "Invalid credentials in Authorization header"), "The hub says: Invalid credentials"),
        ((403, "Access to this resource is disabled."), "The hub says: Access to this resource"),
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


def downloaded_shards(cache, revision=None):
    folder = hub.fetch("org/model", revision, hub.WEIGHTS, cache)
    assert [entry for entry in cache.iterdir() if entry.is_dir()] == [folder]
    return contents(folder)


def contents(folder):
    return {path.name: path.read_text() for path in folder.glob("*.*")}


def interrupt(server, cache):
    server.RequestHandlerClass, server.failing = Serving, SHARDS[-1:]
    with pytest.raises(OSError):
        downloaded_shards(cache)
    assert sorted(server.sent) == SHARDS[:-1]
    server.failing, server.sent = [], []


def test_a_download_goes_on_with_the_files_that_it_lacks(server, tmp_path):
    interrupt(server, tmp_path)
    assert downloaded_shards(tmp_path) == {name: name + server.commit for name in SHARDS}
    assert server.sent == SHARDS[-1:]


def test_files_of_two_commits_are_never_mixed(server, tmp_path):
    interrupt(server, tmp_path)
    server.commit = "b" * 40
    interrupt(server, tmp_path)
    assert {path.parent.name for path in tmp_path.rglob("*.safetensors")} == {"b" * 40}
    server.commit = "c" * 40
    assert downloaded_shards(tmp_path) == {name: name + server.commit for name in SHARDS}


def test_a_volume_with_no_hard_links_starts_over(server, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links here")

    monkeypatch.setattr(os, "link", refuse)
    interrupt(server, tmp_path)
    assert downloaded_shards(tmp_path) == {name: name + server.commit for name in SHARDS}
    assert sorted(server.sent) == SHARDS


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT])
def test_a_download_that_fills_the_volume_gives_the_room_back(server, tmp_path, monkeypatch, number):
    def fill(_):
        raise OSError(number, os.strerror(number))

    interrupt(server, tmp_path)
    monkeypatch.setattr("drawbar.train.download.sync", fill)
    with pytest.raises(OSError, match=os.strerror(number)):
        downloaded_shards(tmp_path)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_hub_that_fails_before_the_last_template_leaves_no_folder_without_it(server, tmp_path):
    server.RequestHandlerClass, server.failing = Serving, SETTINGS[:1]
    with pytest.raises(OSError):
        hub.fetch("org/model", None, hub.SETTINGS, tmp_path)
    server.failing = []
    assert (hub.fetch("org/model", None, hub.SETTINGS, tmp_path) / SETTINGS[0]).exists()


def test_the_named_revision_is_the_one_fetched(server, tmp_path):
    server.RequestHandlerClass = Serving
    assert downloaded_shards(tmp_path, "v9") == {name: name + TAGGED for name in SHARDS}


def test_a_kept_file_that_was_cut_is_fetched_again(server, tmp_path):
    interrupt(server, tmp_path)
    os.truncate(next(tmp_path.rglob(SHARDS[0])), 3)
    assert downloaded_shards(tmp_path) == {name: name + server.commit for name in SHARDS}


def test_a_download_stops_once_another_node_has_finished_it(server, tmp_path, monkeypatch):
    def finish_elsewhere(_):
        (draft,) = tmp_path.glob("*.draft-*")
        shutil.rmtree(draft)
        draft.with_suffix("").mkdir()

    monkeypatch.setattr("drawbar.train.download._AT_ONCE", 1)
    monkeypatch.setattr("drawbar.train.download.sync", finish_elsewhere)
    server.RequestHandlerClass = Serving
    assert downloaded_shards(tmp_path) == {}
    assert server.sent == SHARDS[:1]


@pytest.fixture
def settings(server, tmp_path):
    """Those of commit aaa…, after which the branch has moved."""
    server.RequestHandlerClass = Serving
    folder = hub.fetch("org/model", None, hub.SETTINGS, tmp_path)
    server.commit = "b" * 40
    return folder


def test_the_weights_are_those_of_the_settings_though_the_branch_has_moved(settings, tmp_path):
    assert contents(hub.fetch_weights("org/model", None, tmp_path)) == {
        name: name + "a" * 40 for name in SHARDS
    }


def test_two_names_for_one_commit_share_its_weights(server, tmp_path):
    server.RequestHandlerClass = Serving
    folders = {hub.fetch_weights("org/model", name, tmp_path) for name in (None, "main", server.commit)}
    assert len(folders) == 1 and sorted(server.sent).count(SHARDS[0]) == 1


def test_a_commit_that_the_hub_has_lost_names_the_folder_to_delete(server, settings, tmp_path):
    server.RequestHandlerClass, server.answer = Refusing, (404, "RevisionNotFound")
    assert f"Delete {settings} " in fatal("ModelNotFound", hub.fetch_weights, "org/model", None, tmp_path)
    shutil.rmtree(settings)
    server.RequestHandlerClass = Serving
    assert contents(hub.fetch_weights("org/model", None, tmp_path))[SHARDS[0]] == SHARDS[0] + "b" * 40


def test_a_cache_that_records_no_commit_still_needs_no_network(server, settings, tmp_path):
    weights = hub.fetch("org/model", None, hub.WEIGHTS, tmp_path)
    (settings / "COMMIT").unlink()
    server.RequestHandlerClass, server.answer = Refusing, (501, "")
    assert hub.fetch_weights("org/model", None, tmp_path) == weights


@pytest.fixture
def offline(server, monkeypatch, tmp_path):
    """With a cache of the user's own, which the hub's client has filled."""
    server.RequestHandlerClass = Serving
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "own"))
    for name in ("config.json", SHARDS[0]):
        huggingface_hub.HfApi().hf_hub_download("org/model", name)
    hub.fetch("org/fetched", None, hub.SETTINGS, tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def test_offline_a_model_comes_from_the_users_own_cache_unless_the_volume_has_it(offline, tmp_path):
    settings = hub.fetch("org/model", None, hub.SETTINGS, tmp_path)
    assert (settings / "config.json").read_text() == "config.json" + "a" * 40
    assert (hub.fetch_weights("org/model", None, tmp_path) / SHARDS[0]).read_text() == SHARDS[0] + "a" * 40
    assert hub.fetch("org/fetched", None, hub.SETTINGS, tmp_path).parent == tmp_path


@pytest.mark.parametrize(("name", "revision"), [("org/other", None), ("org/model", "v9")])
def test_offline_a_model_that_is_in_no_cache_is_fatal(offline, tmp_path, name, revision):
    assert "HF_HUB_OFFLINE" in fatal("ModelNotFound", hub.fetch, name, revision, hub.SETTINGS, tmp_path)


def test_offline_weights_that_were_never_fetched_are_called_missing(offline, tmp_path):
    (hub.fetch("org/model", None, hub.SETTINGS, tmp_path) / SHARDS[0]).unlink()
    assert "has no weights of org/model" in fatal(
        "ModelNotFound", hub.fetch_weights, "org/model", None, tmp_path
    )


def answer_for_a_while(server, method, where, replies):
    """Each of `replies` is a status with its headers, or None for silence until the client hangs up."""
    replies = iter(replies)

    def handle(self):
        if where not in self.path or (reply := next(replies, "served")) == "served":
            getattr(Serving, method)(self)
        elif reply is None:
            self.rfile.read()
        else:
            self.send_response(reply[0])
            for header in {"Content-Length": "0", **reply[1]}.items():
                self.send_header(*header)
            self.end_headers()

    server.RequestHandlerClass = type("Moody", (Serving,), {method: handle})


@pytest.fixture
def pauses(monkeypatch):
    monkeypatch.setattr(hub_errors, "time", SimpleNamespace(sleep=(pauses := []).append))
    return pauses


@pytest.mark.parametrize(
    ("where", "replies", "expected"),
    [
        ("/api/", [(429, {"Retry-After": "120"})], [120]),
        ("/api/", [(503, {})] * 3, [1, 2, 4]),
        ("/api/", [(429, {"Retry-After": "86400"})], [360]),
        (SHARDS[2], [(503, {})], [1]),
    ],
)
def test_a_busy_hub_is_waited_for(server, tmp_path, pauses, where, replies, expected):
    answer_for_a_while(server, "do_GET", where, replies)
    assert downloaded_shards(tmp_path) == {name: name + server.commit for name in SHARDS}
    assert (pauses, sorted(server.sent)) == (expected, SHARDS)


def test_a_hub_that_falls_silent_is_asked_again(server, tmp_path, pauses, monkeypatch):
    monkeypatch.setattr("drawbar.train.download._SECONDS_TO_ANSWER", 0.2)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0)
    answer_for_a_while(server, "do_GET", "/api/", [None])
    assert len(downloaded_shards(tmp_path)) == len(SHARDS)
    assert pauses[0] == 1


def test_a_slow_mirror_is_given_the_time_that_the_user_has_set(server, tmp_path, pauses, monkeypatch):
    monkeypatch.setattr("drawbar.train.download._SECONDS_TO_ANSWER", 1e-9)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 60)
    server.RequestHandlerClass = Serving
    server.spoil = lambda _, body: time.sleep(0.01) or body
    assert (len(downloaded_shards(tmp_path)), pauses) == (len(SHARDS), [])


def test_a_hub_that_stays_busy_is_left_to_a_restart_after_six_minutes(server, tmp_path, pauses):
    server.answer = 503, ""
    with pytest.raises(OSError, match="503"):
        downloaded_shards(tmp_path)
    assert (sum(pauses), max(pauses)) == (360, 60)


def test_a_token_that_may_list_a_model_but_not_read_it_is_fatal(server, tmp_path):
    refused = 403, {"X-Error-Message": "Please enable access to gated repositories"}
    answer_for_a_while(server, "do_HEAD", "/resolve/", [refused] * 9)
    assert "The hub says: Please enable access" in fatal("ModelNotFound", downloaded_shards, tmp_path)


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_by_the_hubs_storage_is_left_to_a_restart(server, tmp_path, status):
    answer_for_a_while(server, "do_GET", "/resolve/", [(302, {"Location": "/storage"})] * len(SHARDS))
    redirecting = server.RequestHandlerClass

    def handle(self):
        (Refusing if self.path == "/storage" else redirecting).do_GET(self)

    server.RequestHandlerClass, server.answer = type("Storage", (Serving,), {"do_GET": handle}), (status, "")
    with pytest.raises(OSError, match=str(status)):
        downloaded_shards(tmp_path)


@pytest.mark.parametrize(
    ("file", "spoil", "expected"),
    [
        (SHARDS[1], lambda body: body[:9], "it has 9 bytes, and is listed with 59"),
        (SHARDS[1], lambda body: bytes(len(body)), "its SHA-256 is not the one listed"),
        ("", lambda _: b"<html>Blocked", r"http://127.0.0.1:\d+ sent '<html>Blocked', not JSON"),
    ],
)
def test_what_a_mirror_has_spoiled_is_never_kept(server, tmp_path, file, spoil, expected):
    server.RequestHandlerClass = Serving
    server.spoil = lambda name, body: spoil(body) if name == file else body
    with pytest.raises(OSError, match=expected):
        downloaded_shards(tmp_path)
    server.spoil = lambda _, body: body
    assert downloaded_shards(tmp_path) == {name: name + server.commit for name in SHARDS}


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 3)], ids=["lost", "cut"])
def test_a_download_that_was_damaged_on_the_volume_is_made_again(server, tmp_path, damage):
    server.RequestHandlerClass = Serving
    damage(hub.fetch("org/model", None, hub.WEIGHTS, tmp_path) / SHARDS[1])
    assert downloaded_shards(tmp_path) == {name: name + server.commit for name in SHARDS}


def test_a_download_that_records_no_sizes_is_used_as_it_is(server, settings, tmp_path):
    weights = hub.fetch_weights("org/model", None, tmp_path)
    (weights / "SIZES").unlink()
    server.RequestHandlerClass, server.answer = Refusing, (501, "")
    assert hub.fetch_weights("org/model", None, tmp_path) == weights


def test_settings_edited_on_the_volume_stay_at_their_commit(settings, tmp_path):
    (settings / "config.json").write_text("{}")
    assert (hub.fetch("org/model", None, hub.SETTINGS, tmp_path) / "config.json").read_text() == "{}"
    assert contents(hub.fetch_weights("org/model", None, tmp_path))[SHARDS[0]] == SHARDS[0] + "a" * 40


def test_offline_the_only_copy_of_damaged_weights_is_kept(settings, tmp_path, monkeypatch):
    weights = hub.fetch_weights("org/model", None, tmp_path)
    (weights / SHARDS[0]).unlink()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert sorted(contents(hub.fetch_weights("org/model", None, tmp_path))) == SHARDS[1:]


def test_a_mirror_may_list_the_size_of_a_large_files_pointer(server, tmp_path, monkeypatch):
    pointer = {"type": "file", "size": 9, "oid": "0" * 40}
    monkeypatch.setattr(f"{__name__}.listed", lambda name, _: pointer | {"path": name})
    server.RequestHandlerClass = Serving
    assert downloaded_shards(tmp_path) == {name: name + server.commit for name in SHARDS}


def test_shards_are_fetched_by_the_names_that_the_index_gives(server, tmp_path):
    shard, index = "pytorch_model-1.safetensors", "model.safetensors.index.json"
    server.RequestHandlerClass = Serving
    server.files = {shard: None, "other.safetensors": None, index: json.dumps({"weight_map": {"w": shard}})}
    assert set(contents(hub.fetch_weights("org/model", None, tmp_path))) == {shard, index}


def test_a_commit_with_only_pickles_names_the_folder_that_holds_the_job_to_it(server, settings, tmp_path):
    server.files = {"pytorch_model.bin": None}
    assert f"Delete {settings} " in fatal("BadModel", hub.fetch_weights, "org/model", None, tmp_path)
    server.files = dict.fromkeys(FILES)  # that answer was not cached
    assert sorted(contents(hub.fetch_weights("org/model", None, tmp_path))) == SHARDS


def with_index(server, shards, *others):
    index = json.dumps({"weight_map": {shard: shard for shard in shards}})
    server.RequestHandlerClass = Serving
    server.files = dict.fromkeys([*shards, *others]) | {"model.safetensors.index.json": index}


@pytest.mark.parametrize(
    ("shards", "others", "expected"),
    [
        (SHARDS, ["model.safetensors"], ["model.safetensors"]),
        ([f"./{SHARDS[0]}"], SHARDS, SHARDS[:1]),
        (SHARDS, ["model.fp16.safetensors"], SHARDS),
        ([], ["model.safetensors", "model.fp16.safetensors"], ["model.safetensors"]),
        (["model.safetensors", SHARDS[0]], [], [SHARDS[0], "model.safetensors"]),
        (["parts/[1].safetensors"], ["parts/1.safetensors"], ["parts/[1].safetensors"]),
    ],
)
def test_just_the_weights_that_are_read_are_fetched(server, tmp_path, shards, others, expected):
    with_index(server, shards, *others)
    folder = hub.fetch_weights("org/model", None, tmp_path)
    assert sorted(folder.rglob("*.safetensors")) == weight_files(folder) == [folder / n for n in expected]


def test_a_shard_in_a_subfolder_that_was_cut_on_the_volume_is_fetched_again(server, tmp_path):
    with_index(server, [shard := "parts/1.safetensors"])
    os.truncate(hub.fetch_weights("org/model", None, tmp_path) / shard, 3)
    assert (hub.fetch_weights("org/model", None, tmp_path) / shard).read_text() == shard + server.commit


@pytest.mark.parametrize("shard", ["../out.safetensors", "{}/out.safetensors"])
def test_an_index_cannot_send_a_download_out_of_its_folder(server, tmp_path, shard):
    with_index(server, [shard.format(tmp_path)])
    assert "which its index names" in fatal("BadModel", hub.fetch_weights, "org/model", None, tmp_path)
    assert not list(tmp_path.rglob("out.safetensors"))


def test_a_download_that_left_out_a_shard_is_made_again(server, tmp_path):
    with_index(server, [shard := "parts/1.safetensors"])
    folder = hub.fetch_weights("org/model", None, tmp_path)
    shutil.rmtree(folder / "parts")
    (folder / "SIZES").write_text("{}")
    assert (hub.fetch_weights("org/model", None, tmp_path) / shard).exists()


def test_a_cached_single_file_beside_an_outdated_index_needs_no_network(server, tmp_path):
    with_index(server, SHARDS, "model.safetensors")
    folder = hub.fetch_weights("org/model", None, tmp_path)
    (folder / "model.safetensors.index.json").write_text(server.files["model.safetensors.index.json"])
    server.RequestHandlerClass, server.answer = Refusing, (501, "")
    assert hub.fetch_weights("org/model", None, tmp_path) == folder
