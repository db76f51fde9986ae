"""What a converted job still expects of Kubeflow. Only its author can put these right. Pure."""

import re
from collections.abc import Iterator

from drawbar_api import names
from drawbar_api.job import TrainingJob
from drawbar_cli.shells import shell_remarks

_OTHER_ACCELERATOR = re.compile(r"/.*(gpu|mig-|gaudi|neuron|tpu)|^gpu\.")


def remarks_on_labels(document: object) -> Iterator[str]:
    if re.search(r"training\.kubeflow\.org/(job|replica|operator)-", str(document)):
        yield f"pods will not have Kubeflow's labels: use {names.JOB_LABEL} and {names.WORKER_LABEL}"


def remarks(job: TrainingJob) -> Iterator[str]:
    spec, pod = job.spec, (job.spec.pod_template or {}).get("spec", {})
    env = [each.to_json() for each in spec.env]
    if re.search(rf"({re.escape(job.metadata.name)}|[)}}])-(master|worker)-[\d$]", str(spec.to_json())):
        yield "the job names Kubeflow's pods, which will not exist: use $(PET_MASTER_ADDR) for the first"
    if re.search(r"HOSTNAME|\$\(hostname|`hostname|metadata\.name'", str([spec.command, env])):
        yield "a host's or pod's name no longer tells its role or index: use PET_NODE_RANK"
    yield from remarks_on_labels([env, pod])
    if any(
        re.search(r"""(?s)--rdzv|PET_RDZV|torch.*--nnodes[= ]["']?\d""", word) for word in spec.command or ()
    ):
        yield "the command sets up its own rendezvous: remove torchrun's --rdzv and --nnodes options from it"
    yield from shell_remarks(spec)
    if names.KUEUE_QUEUE_LABEL in job.metadata.labels:
        yield f"the job stays Queued while it has the label {names.KUEUE_QUEUE_LABEL}: Kueue cannot admit it"
    for name in (each for each in spec.workers.resources.limits or {} if _OTHER_ACCELERATOR.search(each)):
        yield f"{name} is not counted as GPUs: check workers.ranksPerWorker, which is {spec.workers.ranks}"
    if pod.keys() & {"serviceAccountName", "serviceAccount"} and "automountServiceAccountToken" not in pod:
        yield "pods get no Kubernetes token, unless podTemplate sets automountServiceAccountToken: true"
    for container in pod.get("containers", ()):
        if container["name"] != names.CONTAINER:
            if re.search(r"\b(RANK|WORLD_SIZE|MASTER_(ADDR|PORT)|PET_\w+)\b", str(container)):
                yield f"the container {container['name']} no longer gets RANK, MASTER_ADDR and the like"
        elif re.search(rf"'mountPath': '{names.VOLUME_ROOT}/?'", str(container)):
            yield f"the mount at {names.VOLUME_ROOT} would take the place of a spec.checkpoint's volume"
