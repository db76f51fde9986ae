import json
import os
import re
import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner

from drawbar_api.job import parse_job
from drawbar_api.kubectl_yaml import load_all
from drawbar_cli.app import app
from drawbar_cli.kubeflow.torchrun import split_torchrun
from drawbar_operator.pods.template import PodSettings, worker_template


def role(replicas=1, pod=None, **container):
    container = {"name": "pytorch", "image": "team/job:1", "command": ["python", "train.py"]} | container
    return {"replicas": replicas, "template": {"spec": {"containers": [container], **(pod or {})}}}


def pytorch_job(master=None, worker=None, **spec):
    roles = {name: each for name, each in (("Master", master), ("Worker", worker)) if each}
    spec = {"pytorchReplicaSpecs": roles, **spec}
    return {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "metadata": {"name": "old"}, "spec": spec}


def invoke(*documents, options=()):
    return CliRunner().invoke(app, ["convert", "-", *options], input="\n".join(map(json.dumps, documents)))


def convert(source, *options):
    """The new spec, which must make a pod, and the notes."""
    result = invoke(source, options=options)
    assert result.exit_code == 0, result.output
    (document,) = load_all(result.stdout)
    job = parse_job(document)
    worker_template(job, PodSettings())
    return job.spec, result.stderr


def test_master_and_workers_become_one_gang_with_nothing_to_note():
    resources = {"limits": {"nvidia.com/gpu": "4", "memory": "64Gi"}, "requests": {"nvidia.com/gpu": 4}}
    alike = {"args": ["--epochs", "3"], "resources": resources}
    spec, notes = convert(pytorch_job(role(**alike), role(3, **alike)))
    assert (spec.image, spec.launch, notes) == ("team/job:1", "PerPod", "")
    assert spec.command == ["python", "train.py", "--epochs", "3"]
    assert (spec.workers.count, spec.workers.gpus_per_worker) == (4, 4)
    assert spec.workers.resources.to_json() == {"limits": {"memory": "64Gi"}}


def test_a_script_with_no_launcher_still_gets_kubeflows_variables():
    spec, notes = convert(pytorch_job(role(env=[{"name": "MASTER_ADDR", "value": "old-master-0"}])))
    assert {each.name: each.value for each in spec.env} == {
        "MASTER_ADDR": "$(PET_MASTER_ADDR)",
        "MASTER_PORT": "$(PET_MASTER_PORT)",
        "WORLD_SIZE": "$(PET_NNODES)",
        "RANK": "$(PET_NODE_RANK)",
    }
    assert "env MASTER_ADDR: left out" in notes


def test_a_container_with_only_args_needs_its_entrypoint():
    source = pytorch_job(role(command=None, args=["--backend", "nccl"]))
    spec, notes = convert(source)
    assert spec.command[1:] == ["--backend", "nccl"] and spec.command[0] in notes and "--entrypoint" in notes
    spec, notes = convert(source, "--entrypoint", "python '/my app/main.py'")
    assert (spec.command, notes) == (["python", "/my app/main.py", "--backend", "nccl"], "")


def test_an_elastic_policy_becomes_a_least_size():
    command = ["python", "-m", "torch.distributed.run", "--rdzv_backend=c10d", "main.py"]
    policy = {"minReplicas": 2, "maxReplicas": 8, "maxRestarts": 9, "nProcPerNode": 2, "metrics": [{}]}
    spec, notes = convert(pytorch_job(worker=role(4, command=command), elasticPolicy=policy))
    assert (spec.workers.count, spec.workers.min, spec.workers.ranks) == (4, 2, 2)
    assert spec.command == ["python", "-m", "torch.distributed.run", "main.py"]
    assert spec.recovery.max_consecutive_failures == 9
    assert all(word in notes for word in ("maxReplicas", "elasticPolicy.metrics", "--rdzv_backend"))


def test_only_torchruns_own_rendezvous_options_are_taken():
    words = "/usr/bin/torchrun --nnodes 1:4 --tee 3 --nproc-per-node=8 --rdzv-id x -m pkg --nnodes 5"
    command, taken = split_torchrun(words.split())
    assert " ".join(command) == "/usr/bin/torchrun --tee 3 -m pkg --nnodes 5"
    assert taken == {"nnodes": "1:4", "nproc_per_node": "8", "rdzv_id": "x"}
    assert split_torchrun(["python", "torchrun.py"]) is None


def test_the_converted_torchrun_command_meets_its_peer_through_drawbars_variables(tmp_path, free_port):
    script = tmp_path / "main.py"
    script.write_text("import os; print('rank', os.environ['RANK'], 'of', os.environ['WORLD_SIZE'])")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--rdzv_backend=c10d", "--nnodes=1:2"]
    spec, _ = convert(pytorch_job(worker=role(2, command=[*launcher, str(script)])))
    shared = {"PET_NNODES": "2", "PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(free_port)}
    pods = [
        subprocess.Popen(
            spec.command, env=os.environ | shared | {"PET_NODE_RANK": rank}, stdout=subprocess.PIPE
        )
        for rank in "01"
    ]
    try:
        assert [pod.communicate(timeout=120)[0] for pod in pods] == [b"rank 0 of 2\n", b"rank 1 of 2\n"]
    finally:
        for pod in pods:
            pod.kill()


@pytest.fixture
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_the_run_policy_and_the_pod_are_carried_over_or_named():
    volumes, mounts = [{"name": "data", "emptyDir": {}}], [{"name": "data", "mountPath": "/data"}]
    pod = {"volumes": volumes, "schedulerName": "volcano", "nodeName": "a", "nodeSelector": {"pool": "x"}}
    worker = role(2, pod, volumeMounts=mounts) | {"restartPolicy": "Never"}
    sidecar = {"name": "proxy", "image": "proxy", "ports": [{"containerPort": 80}]}
    worker["template"]["spec"]["containers"].insert(0, sidecar)
    policy = {
        "activeDeadlineSeconds": 60,
        "ttlSecondsAfterFinished": 0,
        "suspend": True,
        "cleanPodPolicy": "None",
    }
    policy["schedulingPolicy"] = {"priorityClass": "high", "queue": "q"}
    spec, notes = convert(pytorch_job(worker=worker, runPolicy=policy))
    assert (spec.active_deadline_seconds, spec.ttl_seconds_after_finished, spec.suspend) == (60, 0, True)
    assert (spec.priority_class_name, spec.recovery.max_consecutive_failures) == ("high", 0)
    containers = [{"name": "trainer", "volumeMounts": mounts}, sidecar]
    assert spec.pod_template == {
        "spec": {"containers": containers, "volumes": volumes, "nodeSelector": {"pool": "x"}}
    }
    assert re.findall("cleanPodPolicy|queue|schedulerName|nodeName", notes) == [
        "cleanPodPolicy", "queue", "nodeName", "schedulerName"
    ]  # fmt: skip


def test_what_the_master_alone_had_is_named():
    _, notes = convert(pytorch_job(role(args=["--chief"]), role(2)))
    assert "Master's template.spec.containers[0].args differs" in notes


def test_a_shell_line_with_its_own_rendezvous_is_kept_and_named():
    command = ["sh", "-c", "set -e\ntorchrun --rdzv_endpoint old-worker-0:29400 main.py\n"]
    spec, notes = convert(pytorch_job(worker=role(2, command=command)))
    assert spec.command == command and "--rdzv" in notes and "Kubeflow's pods" in notes


def test_text_stays_text():
    words = [
        "no",
        "Y",
        "on",
        "3e-4",
        "010",
        "0x1F",
        "0o7",
        "<<",
        "Null",
        ".INF",
        "語\u2028🙂",
        "two\n  lines \n",
        "1_000",
        "1:30",
        "2027-01-05",
        "",
        "~",
        "a: b",
        " x\n\n",
        "\x1b[2J",
        "\x85",
    ]
    spec, notes = convert(pytorch_job(role(args=words), **{"\x1b[2J": 1}))
    assert spec.command[2:] == words and "\x1b" not in notes and "[2J" in notes


def test_other_objects_pass_through_and_server_fields_do_not():
    settings = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "s"}, "data": {"debug": "off"}}
    source = pytorch_job(role()) | {"status": {"conditions": []}}
    source["metadata"] |= {"namespace": "team", "uid": "1", "labels": {"kueue.x-k8s.io/queue-name": "q"}}
    first, second = load_all(invoke(settings, source).stdout)
    assert first == settings and "status" not in second
    assert second["metadata"] == {
        "name": "old",
        "namespace": "team",
        "labels": {"kueue.x-k8s.io/queue-name": "q"},
    }


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ({"kind": "TFJob"}, "no object of kind PyTorchJob"),
        ({"kind": "PyTorchJob"}, "spec: Field required"),
        (pytorch_job(), "no replicas"),
        (pytorch_job(role(args=[3])), "containers.0.args.0"),
        (pytorch_job(role(image=None)), "image"),
        (pytorch_job(role(replicas=10**6)), "workers.count"),
        (pytorch_job(role(resources={"limits": {"nvidia.com/gpu": "many"}})), "gpusPerWorker"),
        (pytorch_job(role()) | {"metadata": {}}, "metadata.name"),
    ],
)
def test_bad_input_exits_with_2_and_prints_no_job(source, expected):
    result = invoke(source)
    assert (result.exit_code, result.stdout) == (2, "") and expected in result.stderr


def variables(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def test_a_short_option_with_its_value_attached_does_not_hide_the_script():
    words = ["torchrun", "-r", "1", "-t3", "main.py", "--master_port", "5", "--nnodes=7"]
    spec, notes = convert(pytorch_job(role(command=words), nprocPerNode=1))
    assert (spec.command, notes) == (words, "")


@pytest.mark.parametrize(
    ("flag", "env", "setting", "ranks"),
    [
        ("2", {"PET_NPROC_PER_NODE": "1"}, None, 2),
        ("$(PET_NPROC_PER_NODE)", {}, "3", 3),
        ("$(GPUS)", {"GPUS": "4"}, None, 4),
        (None, {"N": "5", "PET_NPROC_PER_NODE": "$(N)"}, None, 5),
    ],
)
def test_the_number_of_ranks_is_found_wherever_it_was_given(flag, env, setting, ranks):
    command = ["torchrun", *([f"--nproc_per_node={flag}"] if flag else []), "main.py"]
    spec, _ = convert(pytorch_job(role(command=command, env=variables(**env)), nprocPerNode=setting))
    assert spec.workers.ranks == ranks
    assert "PET_NPROC_PER_NODE" not in [each.name for each in spec.env]


def test_a_rank_or_world_size_that_kubeflow_overrode_is_left_out():
    def env(spec):
        return {each.name: each.value for each in spec.env}

    own = role(env=variables(WORLD_SIZE="8", RANK="1"))
    assert env(convert(pytorch_job(own))[0]) == env(convert(pytorch_job(role()))[0])
    assert env(convert(pytorch_job(worker=own))[0])["WORLD_SIZE"] == "8"


@pytest.mark.parametrize(
    ("flag", "backoff", "limit"), [(0, None, 5), (100, 0, 100), (0, 0, 0), (0, 3, 3)], ids=str
)
def test_a_job_is_retried_if_either_kubeflow_or_torchrun_did_so(flag, backoff, limit):
    master = role(command=["torchrun", f"--max_restarts={flag}", "main.py"])
    spec, _ = convert(pytorch_job(master, runPolicy={"backoffLimit": backoff}))
    assert spec.recovery.max_consecutive_failures == limit


def shell(line):
    return role(command=["/bin/bash", "-ec", line])


def with_sidecar(**sidecar):
    master = role()
    master["template"]["spec"]["containers"].append({"name": "side", "image": "x", **sidecar})
    return master


INDEX = {"fieldRef": {"fieldPath": "metadata.labels['training.kubeflow.org/replica-index']"}}


@pytest.mark.parametrize(
    ("master", "expected"),
    [
        (shell("exec python a.py --init tcp://${JOB}-master-0:1"), "names Kubeflow's pods"),
        (shell("exec python a.py --rank ${HOSTNAME##*-}"), "no longer tells its role"),
        (shell("exec torchrun --nnodes=1:4 a.py"), "its own rendezvous"),
        (shell("cd /app; python a.py"), "put exec before"),
        (role(env=[{"name": "INDEX", "valueFrom": INDEX}]), "Kubeflow's labels"),
        (role(command=["torchrun", "a.py"]), "nprocPerNode auto"),
        (role(resources={"limits": {"amd.com/gpu": 8}}), "amd.com/gpu is not counted"),
        (role(pod={"serviceAccountName": "a"}), "no Kubernetes token"),
        (
            role(args=["--nnodes=2"], volumeMounts=[{"name": "a", "mountPath": "/checkpoints"}]),
            "mount at /checkpoints",
        ),
        (with_sidecar(args=["--rank=$(RANK)"]), "side no longer gets RANK"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_work_differently_is_named_and_nothing_else(master, expected):
    (note,) = convert(pytorch_job(master))[1].splitlines()
    assert expected in note


def test_a_queue_and_another_objects_selector_are_named():
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "s"}}
    service["spec"] = {"selector": {"training.kubeflow.org/job-name": "old"}}
    source = pytorch_job(role())
    source["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "q"}
    first, second = invoke(service, source).stderr.splitlines()
    assert first.startswith("object 1: pods will not have Kubeflow's labels") and "stays Queued" in second


def test_kubeflows_names_are_found_in_a_scripts_options_and_in_annotations():
    master = role(command=["torchrun", "a.py", "--id=$(PET_RDZV_ID)"])
    master["template"]["metadata"] = {"annotations": {"peer": "old-master-0"}}
    _, notes = convert(pytorch_job(master))
    assert "its own rendezvous" in notes and "Kubeflow's pods" in notes


def test_a_slip_within_braces_is_refused_and_not_erased():
    result = invoke(pytorch_job(role(resources={"limits": {"nvidia.com/gpu:8": None}})))
    assert (result.exit_code, "'nvidia.com/gpu:8' with no value" in result.stderr) == (2, True)


@pytest.mark.parametrize("encoding", ["latin-1", "cp1252"])
def test_the_manifest_is_utf_8_whatever_the_locale(encoding):
    source = json.dumps(pytorch_job(role(args=["é", "損"])))
    result = CliRunner(charset=encoding).invoke(app, ["convert", "-"], input=source)
    (document,) = load_all(result.stdout_bytes.decode())
    assert document["spec"]["command"][-2:] == ["é", "損"]
