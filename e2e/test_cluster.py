"""The test cluster itself: what other tests take for granted, and would pass without."""

import secrets

import pytest

from e2e.cluster import ApiError, wait_for

SERVER = "import http.server as h; h.test(h.SimpleHTTPRequestHandler, port=8000, bind='0.0.0.0')"
CLOCK = "import time\nwhile True: open('/volume/{name}', 'a').write('.'); time.sleep(0.05)"
FETCH = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1], timeout=1).status)"


@pytest.fixture(scope="module")
def namespace(cluster):
    name = f"provider-{secrets.token_hex(3)}"
    cluster.request("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
    cluster.create_claim(name)
    wait_for("a service account", lambda: cluster.get(f"/api/v1/namespaces/{name}/serviceaccounts/default"))
    yield name
    cluster.request("DELETE", f"/api/v1/namespaces/{name}")


def start_pod(cluster, namespace, name, node, script, phase="Running", **container):
    container |= {
        "name": "main",
        "image": cluster.trainer_image,
        "command": ["python", "-c", script],
        "volumeMounts": [{"name": "volume", "mountPath": "/volume"}],
    }
    spec = {
        "nodeName": node,
        "hostname": name,
        "subdomain": "headless",
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 0,
        "containers": [container],
        "volumes": [{"name": "volume", "persistentVolumeClaim": {"claimName": "checkpoints"}}],
    }
    pods = f"/api/v1/namespaces/{namespace}/pods"
    cluster.request("POST", pods, {"metadata": {"name": name, "labels": {"app": name}}, "spec": spec})
    wait_for(
        f"{name} to be {phase}", lambda: cluster.get(f"{pods}/{name}")["status"]["phase"] == phase, timeout=60
    )
    return cluster.get(f"{pods}/{name}")


def test_a_node_that_is_cut_off_answers_nobody_but_still_writes_to_the_volume(cluster, namespace):
    clock = cluster.volume / namespace
    script = f"import threading; threading.Thread(target=exec, args=({SERVER!r}, {{}})).start()\n"
    start_pod(cluster, namespace, "server", "node6", script + CLOCK.format(name=clock.name))
    start_pod(cluster, namespace, "client", "node1", "import signal; signal.pause()")
    for name, address in (("headless", "None"), ("virtual", "")):
        spec = {"clusterIP": address, "selector": {"app": "server"}, "ports": [{"port": 8000}]}
        cluster.request(
            "POST", f"/api/v1/namespaces/{namespace}/services", {"metadata": {"name": name}, "spec": spec}
        )

    def answers(host):
        command = ("exec", "-n", namespace, "client", "--", "python", "-c", FETCH, f"http://{host}:8000")
        return cluster.kubectl(*command, check=False).stdout.strip() == "200"

    wait_for("the pod's host name to answer", lambda: answers("server.headless"))
    wait_for("the Service to answer", lambda: answers("virtual"))
    assert clock.stat().st_uid == 65532

    cluster.cut_off("node6")
    assert not answers("virtual")
    size = clock.stat().st_size
    wait_for("another write", lambda: clock.stat().st_size > size, timeout=30)

    cluster.reconnect("node6")
    wait_for("the Service to answer again", lambda: answers("virtual"))


def test_a_container_past_its_memory_limit_is_killed(cluster, namespace):
    limits = {"limits": {"memory": "64Mi"}}
    pod = start_pod(cluster, namespace, "greedy", "node2", "b'x' * 2**29", "Failed", resources=limits)
    assert pod["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 137


def test_a_service_account_has_no_rights_until_it_is_given_some(cluster, namespace):
    account = f"system:serviceaccount:{namespace}:default"
    token = cluster.kubectl("create", "token", "default", "-n", namespace, "--audience=test").stdout.strip()
    review = {"spec": {"token": token, "audiences": ["test"]}}
    reviewed = cluster.request("POST", "/apis/authentication.k8s.io/v1/tokenreviews", review)
    assert reviewed["status"]["user"]["username"] == account
    assert "Forbidden" in cluster.kubectl("get", "pods", f"--as={account}", check=False).stderr


def test_pod_security_is_enforced(cluster):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    created = cluster.request(
        "POST", "/api/v1/namespaces", {"metadata": {"generateName": "strict-", "labels": labels}}
    )
    path = f"/api/v1/namespaces/{created['metadata']['name']}"
    wait_for("a service account", lambda: cluster.get(f"{path}/serviceaccounts/default"))
    pod = {
        "metadata": {"name": "plain"},
        "spec": {"containers": [{"name": "main", "image": cluster.trainer_image}]},
    }
    with pytest.raises(ApiError, match="violates PodSecurity"):
        cluster.request("POST", f"{path}/pods?dryRun=All", pod)
    cluster.request("DELETE", path)
