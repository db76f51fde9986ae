"""The commands on a real API server, with statuses that the test writes. See also e2e/test_cli.py."""

import itertools
import json
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from drawbar_api.crd import custom_resource_definition
from drawbar_api.names import API_VERSION, CHECKPOINT_REQUEST_ANNOTATION
from drawbar_api.units import format_time
from drawbar_cli.app import app
from drawbar_cli.errors import BadInput
from drawbar_cli.jobs import waiting, watch
from drawbar_cli.kube import Kube
from e2e.cluster import wait_for
from e2e.cluster.apiserver import bare_api_server

NUMBERS = itertools.count()
PLUGIN_API = "client.authentication.k8s.io/v1"
SAVED = {"step": 40, "path": "a/step-000000040"}


def invoke(kubeconfig, *words):
    return CliRunner().invoke(app, [*words, "--kubeconfig", str(kubeconfig)], catch_exceptions=False)


@pytest.fixture(scope="module")
def server():
    with bare_api_server() as server:
        server.kubeconfig.with_name("before").write_text(invoke(server.kubeconfig, "status", "j").stderr)
        crds = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
        server.api.request("POST", crds, custom_resource_definition())
        wait_for("the CRD", lambda: server.api.get(f"/apis/{API_VERSION}/trainingjobs"))
        wait_for("discovery", lambda: server.api.get(f"/apis/{API_VERSION}"))
        yield server


class Job:
    """`j`, in a namespace of its own."""

    def __init__(self, server, monkeypatch):
        self.server, self.api, self.monkeypatch = server, server.api, monkeypatch
        self.namespace = f"team-{next(NUMBERS)}"
        self.collection = f"/apis/{API_VERSION}/namespaces/{self.namespace}/trainingjobs"
        self.path = f"{self.collection}/j"
        self.api.request("POST", "/api/v1/namespaces", {"metadata": {"name": self.namespace}})
        self.create()

    def create(self):
        spec = {"command": ["train"], "workers": {"count": 100}, "checkpoint": {"claimName": "c"}}
        body = {"apiVersion": API_VERSION, "kind": "TrainingJob", "metadata": {"name": "j"}, "spec": spec}
        self.api.request("POST", self.collection, body)

    def recreate(self):
        self.api.request("DELETE", self.path)
        self.create()

    def get(self):
        return self.api.get(self.path)

    def edit(self, **spec):
        self.api.request("PATCH", self.path, {"spec": spec})

    def report(self, **status):
        seen = {"observedGeneration": self.get()["metadata"]["generation"]}
        self.api.request("PATCH", f"{self.path}/status", {"status": seen | status})

    def request(self):
        return self.get()["metadata"]["annotations"][CHECKPOINT_REQUEST_ANNOTATION]

    def outage(self):
        """The next read fails."""
        real = Kube.get

        def fail(*_):
            self.monkeypatch.setattr(Kube, "get", real)
            raise BadInput("cannot reach the cluster")

        self.monkeypatch.setattr(Kube, "get", fail)

    def run(self, line, *meanwhile):
        """Each of the command's pauses brings the next of `meanwhile`: a status, or something to do."""
        pending = list(meanwhile)

        def pause(_):
            assert pending, "the command is still waiting"
            event = pending.pop(0)
            self.report(**event) if isinstance(event, dict) else event()

        for module in (waiting, watch):
            self.monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": pause}))
        command, *words = line.split()
        result = invoke(self.server.kubeconfig, command, "-n", self.namespace, *words)
        assert not pending, f"the command ended early: {result.output}"
        return result


@pytest.fixture
def job(server, monkeypatch):
    return Job(server, monkeypatch)


def said(result):
    return result.exit_code, result.output.splitlines()[-1]


def test_a_cluster_without_drawbar_is_named_as_the_cause(server):
    assert "has no TrainingJob resource" in server.kubeconfig.with_name("before").read_text()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        *(
            (f"{command} k", "no job k in namespace team-")
            for command in ("status", "logs", "checkpoint", "suspend", "resume")
        ),
        ("status ../pods", "cannot be the name of a job"),
        ("status j -n a/b", "cannot be the name of a namespace"),
        ("status j -A", "not both"),
        ("status j --context nosuch", "nosuch"),
        ("suspend j --timeout 5", "not a duration such as 90s"),
        ("logs j --worker 100", "its last is 99"),
        ("logs j -f", "at most 64 workers"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(job, line, cause):
    before, result = job.get(), job.run(line)
    assert result.exit_code == 2 and cause in result.stderr
    assert job.get() == before


def test_status_lists_a_namespace_or_all_and_takes_kubectls_names(job):
    job.report(phase="Queued", message="no room")
    assert job.run("status").stdout.splitlines()[1].startswith("j     Queued  0/100")
    assert job.namespace in job.run("status -A").stdout
    assert job.run("status -n default").output == "No jobs in namespace default.\n"
    assert json.loads(job.run("status -o json").stdout)["items"] == [job.get()]
    for name in ("j", "tj/j", "trainingjob.drawbar.dev/j"):
        assert json.loads(job.run(f"status {name} -o json").stdout) == job.get()
    assert said(job.run("logs j")) == (1, "Error: no such worker of j has a log now (Queued: no room)")


def test_the_namespace_comes_from_the_chosen_context(job, server, tmp_path):
    config = json.loads(server.kubeconfig.read_text())
    config["contexts"] += [
        {"name": "mine", "context": config["contexts"][0]["context"] | {"namespace": job.namespace}}
    ]
    (tmp_path / "config").write_text(json.dumps(config))
    assert invoke(tmp_path / "config", "status", "j").exit_code == 2
    assert invoke(tmp_path / "config", "status", "j", "--context", "mine").stdout.startswith(
        f"{job.namespace}/j"
    )


@pytest.mark.parametrize(
    "files", ["mine other", "mine blank", "blank mine other", "unset mine other", "absent mine unset"]
)
def test_of_several_kubeconfigs_the_first_to_name_a_context_decides(job, server, tmp_path, files):
    config = json.loads(server.kubeconfig.read_text())
    mine = {"name": "mine", "context": config["contexts"][0]["context"] | {"namespace": job.namespace}}
    (tmp_path / "mine").write_text(json.dumps(config | {"contexts": [mine], "current-context": "mine"}))
    (tmp_path / "other").write_text(json.dumps(config))
    (tmp_path / "unset").write_text(json.dumps(config | {"current-context": ""}))
    (tmp_path / "blank").write_text("\n")
    paths = ":".join(str(tmp_path / name) for name in files.split())
    result = CliRunner().invoke(app, ["status", "j"], env={"KUBECONFIG": paths})
    assert result.stdout.startswith(f"{job.namespace}/j")


def test_a_kubeconfig_in_the_home_of_no_one_is_passed_over(job, server):
    paths = f"~no-such-user/config:{server.kubeconfig}"
    result = CliRunner().invoke(app, ["status", "j", "-n", job.namespace], env={"KUBECONFIG": paths})
    assert result.stdout.startswith(f"{job.namespace}/j")


@pytest.mark.parametrize(("end", "code"), [("Succeeded", 0), ("Failed", 1)])
def test_a_watch_draws_the_loss_outlasts_an_outage_and_ends_as_the_job_does(job, end, code):
    steps = [
        {"phase": "Running", "progress": {"step": step, "loss": loss}} for step, loss in [(1, "9"), (5, "3")]
    ]
    result = job.run("status j -w", steps[0], job.outage, steps[1], lambda: None, {"phase": end})
    assert result.exit_code == code and "Trying again: cannot reach" in result.stderr
    titles = [line.split()[1] for line in result.stdout.splitlines() if line.startswith(job.namespace)]
    assert titles == ["New", "Running", "Running", end]
    assert "9 │⠉" in result.stdout and "3 │" in result.stdout


def test_a_watch_does_not_take_a_new_job_of_the_same_name_for_its_own(job):
    assert said(job.run("status j -w -o json", job.recreate)) == (1, "Error: j was deleted")


def test_checkpoint_waits_for_the_answer_to_its_own_request(job):
    job.report(phase="Running", checkpoint=SAVED | {"request": "old"}, control={"answeredRequest": "old"})

    def answer():
        saved = {"step": 60, "path": "a/step-000000060", "request": job.request()}
        job.report(checkpoint=saved, control={"answeredRequest": job.request()})

    result = job.run("checkpoint j", {"checkpoint": {"step": 50, "path": "periodic"}}, job.outage, answer)
    assert (result.exit_code, result.stdout) == (0, "a/step-000000060\n")
    assert job.get()["metadata"]["generation"] == 1


def test_a_refused_checkpoint_gives_the_operators_reason_and_no_older_path(job):
    def refuse():
        job.report(checkpoint=SAVED, control={"answeredRequest": job.request()})
        event = {
            "metadata": {"name": "refused"},
            "involvedObject": {"namespace": job.namespace, "uid": job.get()["metadata"]["uid"]},
            "reason": "CheckpointRefused",
            "message": f"No checkpoint for request {job.request()!r}: the disk is full\x1b[2J",
        }
        job.api.request("POST", f"/api/v1/namespaces/{job.namespace}/events", event)

    result = job.run("checkpoint j", refuse)
    assert (result.exit_code, result.output) == (
        1,
        "Error: no checkpoint was saved: the disk is full\\x1b[2J\n",
    )


def test_suspend_waits_for_the_stop_and_tells_what_it_cost(job):
    stopped = {"phase": "Suspended", "checkpoint": SAVED, "progress": {"step": 43}}
    told = "Suspended j. Its checkpoint is a/step-000000040. It will make 3 step(s) again."
    assert said(job.run("suspend j", {"phase": "Running"}, stopped)) == (0, told)
    assert said(job.run("suspend j")) == (0, told)


def test_suspend_does_not_deny_checkpoints_that_the_job_never_told_of(job):
    assert "its folder may hold some" in job.run("suspend j", {"phase": "Suspended"}).stdout
    assert "drawbar" in [entry["manager"] for entry in job.get()["metadata"]["managedFields"]]


@pytest.mark.parametrize("progress", [None, {"step": 1}])
def test_checkpoint_says_when_the_script_may_have_no_run(job, progress):
    job.report(phase="Running", progress=progress)
    assert ("drawbar.Run" in job.run("checkpoint j --timeout 0s").stderr) == (progress is None)


def test_neither_suspend_nor_resume_revives_a_failed_job(job):
    job.report(phase="Failed", message="it crashed")
    for command in ("suspend", "resume"):
        result = job.run(f"{command} j")
        assert result.exit_code == 1 and "Failed: it crashed" in result.stderr
    assert job.get()["metadata"]["generation"] == 1


@pytest.mark.parametrize("option", ["--no-wait", "--timeout 0s"])
def test_a_request_stands_when_nobody_waits_for_it(job, option):
    assert job.run(f"suspend j {option}").exit_code == (option != "--no-wait")
    assert job.get()["spec"]["suspend"] is True


def queued(reason):
    placed = {"type": "Placed", "status": "False", "reason": reason, "lastTransitionTime": format_time(0)}
    return {"phase": "Queued", "message": reason, "conditions": [placed]}


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        ({"phase": "Running", "resumedFrom": "a/step-000000040"}, (0, "Resumed j from a/step-000000040.")),
        (queued("NoRoom"), (0, "j is Queued: NoRoom")),
        ({"phase": "Failed", "message": "damaged"}, (1, "Error: j did not resume (Failed: damaged)")),
    ],
)
def test_resume_waits_until_the_job_trains_or_must_queue(job, outcome, expected):
    job.edit(suspend=True)
    job.report(phase="Suspended")
    assert said(job.run("resume j", queued("Pending"), {"phase": "Starting"}, outcome)) == expected


def with_plugin(server, path, *command):
    config = json.loads(server.kubeconfig.read_text())
    plugin = {"apiVersion": PLUGIN_API, "command": command[0], "args": command[1:], "installHint": "Ask\nIT."}
    config["users"][0]["user"] = {"exec": plugin}
    path.write_text(json.dumps(config))
    return path


def credential(**status):
    return json.dumps({"apiVersion": PLUGIN_API, "kind": "ExecCredential", "status": status})


@pytest.mark.parametrize("more", [{}, {"expirationTimestamp": None}])
def test_a_credential_plugin_is_used(job, server, tmp_path, more):
    config = with_plugin(server, tmp_path / "config", "echo", credential(token=server.token, **more))
    assert invoke(config, "status", "j", "-n", job.namespace).stdout.startswith(f"{job.namespace}/j")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["no-such-plugin"], "No such file or directory: 'no-such-plugin'. Ask IT."),
        (["sh", "-c", "echo log in again >&2; exit 3"], "returned 3. log in again"),
        (["echo", credential()], "missing token"),
    ],
)
def test_a_credential_plugin_that_fails_is_named_as_the_cause(server, tmp_path, command, cause):
    result = invoke(with_plugin(server, tmp_path / "config", *command), "status", "j")
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 2 and f"credential plugin {command[0]} failed" in line and cause in line


def test_status_is_shown_in_an_encoding_that_lacks_its_characters(job, server):
    job.report(phase="Running", message="é 損", progress={"step": 1, "totalSteps": 2})
    words = ["status", "j", "-n", job.namespace, "--kubeconfig", str(server.kubeconfig)]
    environment = os.environ | {"PYTHONIOENCODING": "latin-1"}
    shown = subprocess.check_output([sys.executable, "-m", "drawbar_cli", *words], env=environment)
    assert b"\xe9 \\u640d\n" in shown and b"############------------ 50%" in shown


def test_a_plugin_that_fails_to_renew_a_token_leaves_the_verdict_to_the_cluster(server, tmp_path):
    answer = tmp_path / "answer"
    answer.write_text(credential(token=server.token, expirationTimestamp="2000-01-01T00:00:00Z"))
    kube = Kube(str(with_plugin(server, tmp_path / "config", "cat", str(answer))), None, None)
    before = kube.get("/api/v1/namespaces/default")
    answer.unlink()
    assert kube.get("/api/v1/namespaces/default") == before is not None


def test_on_a_terminal_a_plugin_that_fails_speaks_for_itself(server, tmp_path):
    config = with_plugin(server, tmp_path / "config", "sh", "-c", "echo log in again >&2; exit 3")
    ends = os.openpty()
    words = [sys.executable, "-m", "drawbar_cli", "status", "--kubeconfig", config]
    errors = subprocess.run(words, stdout=ends[1], stderr=subprocess.PIPE, text=True, check=False).stderr
    for end in ends:
        os.close(end)
    assert errors == "log in again\nError: the kubeconfig's credential plugin sh failed\n"
