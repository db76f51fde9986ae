"""Streams that are cut, and pods that are replaced. Real kubelets are in e2e/test_cli.py."""

import itertools
import json
import select
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from drawbar_cli.errors import AnswerIsNo, BadInput
from drawbar_cli.jobs import logs
from drawbar_cli.jobs.access import Job
from drawbar_cli.kube import Kube, Refused

JOB = {"metadata": {"name": "j", "namespace": "n", "uid": "u", "generation": 1}, "spec": {}}
CUT = BadInput("cannot reach the cluster")


def pod(name, worker, owner="u", state="running"):
    metadata = {
        "name": name,
        "uid": name,
        "creationTimestamp": "2027-01-01T00:00:00Z",
        "labels": {"drawbar.dev/worker": str(worker)},
        "ownerReferences": [{"uid": owner}],
    }
    status = {"containerStatuses": [{"name": "trainer", "state": {state: {}}}]}
    return {"metadata": metadata, "spec": {}, "status": status}


def at(second, text):
    return f"2027-01-01T00:00:{second:02}.000000000Z {text}"


class ScriptedCluster:
    """Gives each pod's answers in turn. The job ends when none is left."""

    def __init__(self, pods, **answers):
        self.pods, self.answers, self.queries = pods, answers, []

    def get(self, path):
        phase = "Running" if any(self.answers.values()) else "Succeeded"
        return JOB | {"status": {"phase": phase, "observedGeneration": 1}}

    def list(self, path, **query):
        return list(self.pods)

    def lines(self, path, **query):
        self.queries.append(query)
        answers = self.answers[path.split("/")[-2]]
        for item in answers[0] if answers else ():
            if isinstance(item, Exception):
                answers.pop(0)
                raise item
            if isinstance(item, dict):
                self.pods = [item]
            else:
                yield item
        del answers[:1]


@pytest.fixture(autouse=True)
def look_often(monkeypatch):
    monkeypatch.setattr(logs, "_LOOK_SECONDS", 0.01)


def reader(cluster, only=(), tail=None):
    return logs.Logs(cluster, Job.read(JOB), only, tail)


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("\x1b[32mloss\x1b[0m\t2.5", "loss\t2.5"),
        (" 10%\r 50%\r\x1b[K100%\r", "100%"),
        ("\x1b]0;title\x07\x1b[2J\x08", r"\x1b]0;title\x07\x1b[2J\x08"),
        ("\x1b\x1b[m[2J", r"\x1b[2J"),
    ],
)
def test_a_line_is_shown_as_text(line, shown):
    assert logs.as_text(line) == shown


def test_only_the_jobs_own_started_workers_are_read_in_order(capsys):
    others = [pod("s", "spare"), pod("old", 0, owner="another"), pod("new", 3, state="waiting")]
    reader(ScriptedCluster([pod("b", 10), pod("a", 2), *others], a=[["two"]], b=[["ten"]])).print()
    assert capsys.readouterr().out == "[2] two\n[10] ten\n"


def test_a_dead_node_hides_no_other_workers_log(capsys):
    cluster = ScriptedCluster([pod("a", 0), pod("b", 1)], a=[[Refused(500, "no route")]], b=[["alive"]])
    with pytest.raises(AnswerIsNo, match="1 of 2 logs could not be read"):
        reader(cluster).print()
    assert capsys.readouterr() == ("[1] alive\n", "No log of worker 0: no route\n")


def test_following_repeats_and_drops_no_line_when_a_stream_is_cut_or_a_pod_replaced(capsys):
    first = [[at(1, "one"), at(2, "two"), CUT], [at(2, "two"), at(3, "three"), "no container", pod("b", 0)]]
    cluster = ScriptedCluster([pod("a", 0)], a=first, b=[[at(1, "four")]])
    reader(cluster, only=[0], tail=2).follow()
    assert capsys.readouterr().out.split() == ["one", "two", "three", "four"]
    assert [query.get("tailLines") for query in cluster.queries[:3]] == ["2", None, None]
    assert cluster.queries[1]["sinceTime"] == at(2, "").strip()


def test_a_stream_that_is_cut_before_its_first_line_does_not_bring_back_the_whole_log():
    cluster = ScriptedCluster([pod("a", 0)], a=[[CUT], [CUT]])
    reader(cluster, tail=0).follow()
    assert {query.get("tailLines") for query in cluster.queries} == {"0"}


def test_following_without_permission_ends_with_the_reason():
    with pytest.raises(BadInput, match="forbidden"):
        reader(ScriptedCluster([pod("a", 0)], a=[[Refused(403, "forbidden")]])).follow()


@pytest.mark.parametrize(
    ("status", "seconds", "asked", "shown"),
    [(500, 30, 2, "[2] far\n"), (500, 0, 3, "[1] near\n[2] far\n"), (429, 30, 3, "[1] near\n[2] far\n")],
)
def test_a_silent_node_is_waited_for_once(capsys, monkeypatch, status, seconds, asked, shown):
    clock = itertools.count(step=seconds)
    monkeypatch.setattr(logs, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    nodes = {"a": "dead", "b": "dead", "c": "live"}
    pods = [pod(name, index) | {"spec": {"nodeName": nodes[name]}} for index, name in enumerate(nodes)]
    cluster = ScriptedCluster(pods, a=[[Refused(status, "no log")]], b=[["near"]], c=[["far"]])
    with pytest.raises(AnswerIsNo, match=f"{4 - asked} of 3"):
        reader(cluster).print()
    assert (len(cluster.queries), capsys.readouterr().out) == (asked, shown)


def test_a_log_that_stalls_is_given_up_unless_it_is_followed(monkeypatch, tmp_path):
    class Stalling(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
            if "follow" in self.path:
                time.sleep(0.3)
                self.wfile.write(b"late\n")
            else:
                select.select([self.connection], [], [], 30)  # until the client hangs up

    monkeypatch.setattr("drawbar_cli.kube._READ_SECONDS", 0.05)
    with ThreadingHTTPServer(("127.0.0.1", 0), Stalling) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        config = {
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        kube = Kube(str(tmp_path / "config"), "c", None)
        with pytest.raises(BadInput, match="timed out"):
            list(kube.lines("/log"))
        assert list(kube.lines("/log", follow="true")) == ["late"]
        server.shutdown()
