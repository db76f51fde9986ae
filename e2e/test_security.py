"""What a job, or anything else that can reach the operator, cannot do."""

import contextlib
import socket
import ssl
from base64 import b64decode

import pytest

from drawbar_api import names, wire
from e2e.cluster import wait_for
from e2e.cluster.cluster import NAMESPACE, RELEASE
from e2e.jobs import gpus, idle, leader, operator_metrics, python

RESTRICTED = "pod-security.kubernetes.io/enforce=restricted"


@pytest.fixture
def converse(cluster):
    """Sends bytes to the agents' port, and returns the operator's first directive, or None if it hangs up."""
    secret = cluster.get(f"/api/v1/namespaces/{NAMESPACE}/secrets/{RELEASE}-tls")
    tls = ssl.create_default_context(cadata=b64decode(secret["data"]["tls.crt"]).decode())

    def converse(data):
        pod = f"pod/{leader(cluster)['metadata']['name']}"
        with (
            # One each time, since kubectl gives up after a connection that is reset.
            cluster.port_forward(pod, 8443, NAMESPACE) as port,
            socket.create_connection(("127.0.0.1", port), timeout=30) as plain,
            tls.wrap_socket(plain, server_hostname=names.OPERATOR_TLS_NAME) as line,
            contextlib.suppress(ConnectionError, ssl.SSLEOFError),
        ):
            line.sendall(data)
            answer = line.makefile("rb").readline()
            return wire.decode(wire.Directive, answer) if answer else None

    return converse


def test_the_agent_channel_lets_a_pod_speak_for_itself_alone(cluster, jobs, converse):
    ours = jobs.start("ours", idle())
    theirs = jobs.start("theirs", python("import time; time.sleep(3601)"))
    gone = jobs.start("gone", idle())
    for job in (ours, theirs, gone):
        job.wait_phase("Running")

    def token(job=None, audience=names.TOKEN_AUDIENCE):
        bound = ("--bound-object-kind=Pod", f"--bound-object-name={job.pod_names()[0]}") if job else ()
        return cluster.kubectl("create", "token", "default", f"--audience={audience}", *bound).stdout.strip()

    fatal = wire.Failure("Forged", "not by its agent", time=0, fatal=True)

    def forgery(token):
        return wire.encode(wire.Hello(token)) + wire.encode(wire.Report(1, "Failed", failure=fatal))

    deleted = token(gone)
    gone.delete_pod(0, grace=0)
    gone.wait_phase("Running", attempt=2)
    hello = wire.encode(wire.Hello(token(ours)))
    refused = {
        "unauthenticated": [
            forgery(""),
            forgery("no token at all"),
            forgery(token()),
            forgery(token(ours, audience="another-audience")),
            forgery(deleted),
        ],
        "oversized": [hello + b"x" * (wire.MAX_REPORT_BYTES + 1)],
        "malformed": [b"GET / HTTP/1.1\n", hello + b'{"attempt": "one"}\n'],
    }
    before = operator_metrics(cluster)
    for messages in refused.values():
        assert [converse(message) for message in messages] == [None] * len(messages)
    after = operator_metrics(cluster)
    for reason, messages in refused.items():
        (series,) = [name for name in after if "refusals_total" in name and reason in name]
        assert after[series] - before.get(series, 0) >= len(messages)

    # No message names a job, so another job's token reaches that job and no other.
    assert "3601" in converse(forgery(token(theirs))).program.command[-1]
    ours.edit(suspend=True)
    status = ours.wait_phase("Suspended")
    assert (status["attempt"], status["restarts"]["failures"]) == (1, 0)


def test_a_jobs_text_stays_text_and_its_pods_stay_in_its_namespace(cluster, jobs):
    words = ["; touch /tmp/pwned", "`id`", "$HOME", "'\"\\", "*"]
    source = (
        "import os, sys; print(ascii([*sys.argv[1:], os.environ['NOTE']]));"
        "print('\\x1b[2J\\x1b]0;title\\x07\\x9b');"
        "sys.exit(1)"
    )
    spec = python(
        source,
        env=[{"name": "NOTE", "value": "a\nb' $PATH {{ .Values }}"}],
        recovery={"maxConsecutiveFailures": 0},
    )
    job = jobs.start("wordy", spec | {"command": [*spec["command"], *words]})
    intruder = jobs.start("intruder", idle(podTemplate={"metadata": {"namespace": "kube-system"}}))
    climber = jobs.start("climber", idle(checkpoint={"claimName": "checkpoints"}), "kube-public")

    tail = job.wait_phase("Failed")["lastInterruption"]["logTail"]

    assert ascii([*words, spec["env"][0]["value"]]) in tail
    assert (tail + cluster.kubectl("describe", "tj", job.name).stdout).replace("\n", "").isprintable()
    (pod,) = cluster.get("/api/v1/pods?labelSelector=drawbar.dev/job=wordy")["items"]
    assert pod["metadata"]["namespace"] == "default"
    assert pod["spec"]["automountServiceAccountToken"] is False
    intruder.wait_phase("Running")
    (pod,) = cluster.get("/api/v1/pods?labelSelector=drawbar.dev/job=intruder")["items"]
    assert pod["metadata"]["namespace"] == "default"
    # The claim of that name is another namespace's.
    climber.wait_reason("ClaimNotFound")


def test_under_the_restricted_level_the_operator_runs_the_jobs_of_its_namespaces_only(cluster, jobs):
    cluster.kubectl("create", "namespace", "strict", check=False)
    cluster.kubectl("label", "namespace", "strict", NAMESPACE, RESTRICTED)
    cluster.create_claim("strict")
    try:
        before = leader(cluster)["metadata"]["name"]
        cluster.install(namespaces=["strict"], networkPolicy={"enabled": True})
        wait_for("a new leader", lambda: (pod := leader(cluster)) and pod["metadata"]["name"] != before)
        outsider = jobs.start("outsider", idle())
        job = jobs.train("confined", "strict", env={"STEPS": 30}, workers=gpus(1))

        job.finish()

        assert job.checkpoints()[-1] == 30
        assert outsider.status == {}
        account = f"--as=system:serviceaccount:{NAMESPACE}:{RELEASE}"

        def may(*action):
            return cluster.kubectl("auth", "can-i", *action, account, check=False).stdout.strip() == "yes"

        assert may("create", "pods", "-n", "strict")
        assert not may("create", "pods", "-n", "default")
        assert not may("get", "secrets", "-n", "strict")
        assert not may("patch", "nodes")
    finally:
        jobs.clean_up()
        cluster.kubectl("label", "namespace", "strict", NAMESPACE, "pod-security.kubernetes.io/enforce-")
        cluster.install()
