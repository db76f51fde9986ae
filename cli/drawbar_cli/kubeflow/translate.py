"""A PyTorchJob as a TrainingJob, with a note for all that does not carry over. Pure.

The image was not built for Drawbar, so the job is `launch: PerPod`, which runs any image as it is.
"""

import re
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from drawbar.agent.command import expand
from drawbar_api import names
from drawbar_api.job import InvalidJob, parse_job
from drawbar_cli.kubeflow.dependence import remarks
from drawbar_cli.kubeflow.models import Container, Json, Metadata, PyTorchJob, Replicas, Spec, Template
from drawbar_cli.kubeflow.torchrun import split_torchrun

UNKNOWN_ENTRYPOINT = "REPLACE-WITH-THE-IMAGE-ENTRYPOINT"

# What Kubeflow gives each pod, in terms of what Drawbar does. Kubernetes expands the references.
_KUBEFLOW_VARIABLES = {
    "MASTER_ADDR": "$(PET_MASTER_ADDR)",
    "MASTER_PORT": "$(PET_MASTER_PORT)",
    "WORLD_SIZE": "$(PET_NNODES)",
    "RANK": "$(PET_NODE_RANK)",
}
_RENDEZVOUS_VARIABLE = re.compile(
    r"MASTER_(ADDR|PORT)|PET_(MASTER_.*|RDZV_.*|NNODES|NODE_RANK|NPROC_PER_NODE)"
)
_NOT_IN_POD = {
    "nodeName": "Drawbar chooses the nodes; use nodeSelector",
    "schedulerName": "Drawbar places the gang itself",
    "restartPolicy": "Drawbar restarts the whole job; see spec.recovery",
    "activeDeadlineSeconds": "use spec.activeDeadlineSeconds",
    "hostname": "Drawbar names the hosts",
    "subdomain": "Drawbar names the hosts",
}


def translate(raw: Any, entrypoint: list[str]) -> tuple[Json, list[str]]:
    """Raises InvalidJob. `entrypoint` stands in for the image's, where the container has no command."""
    try:
        source = PyTorchJob.model_validate(raw)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise InvalidJob("; ".join(problems)) from None
    notes: list[str] = []
    metadata = _metadata(source.metadata, notes)
    spec = _spec(source.spec, entrypoint, notes)
    job = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": metadata, "spec": spec}
    try:
        parsed = parse_job(job)
    except InvalidJob as error:
        raise InvalidJob(f"it would not be a valid TrainingJob: {error}") from None
    return job, [*notes, *remarks(parsed)]


def _metadata(source: Metadata, notes: list[str]) -> Json:
    name = source.name or (source.generate_name or "").rstrip("-.")
    if not source.name:
        notes.append("metadata.generateName: made the name, since a job finds its checkpoints by its name")
    annotations = {key: value for key, value in source.annotations.items() if key != names.LAST_APPLIED}
    return {"name": name} | _set(namespace=source.namespace, labels=source.labels, annotations=annotations)


def _spec(source: Spec, entrypoint: list[str], notes: list[str]) -> Json:
    role, count = _common_role(source, notes)
    pod, elastic, policy = role.template.spec, source.elastic_policy, source.run_policy
    container = next((each for each in pod.containers if each.name == "pytorch"), pod.containers[0])
    command, options = _command(container, entrypoint, notes)

    resources = container.resources.model_dump(by_alias=True)
    amounts = [resources[side].pop(names.GPU_RESOURCE, 0) for side in ("limits", "requests")]
    gpus = amounts[0] or amounts[1]
    gpus = int(gpus) if str(gpus).isdecimal() else gpus
    processes = _processes(source, container, options) or ("auto" if split_torchrun(command) else "")
    if processes and not processes.isdecimal() and not (gpus and processes in ("auto", "gpu")):
        notes.append(
            f"nprocPerNode {processes}: set workers.ranksPerWorker; the default is one per GPU, or 1"
        )
    if source.nproc_per_node and str(source.nproc_per_node).isdecimal() and int(source.nproc_per_node) > 1:
        notes.append("WORLD_SIZE outside torchrun now counts pods, not pods times nprocPerNode")
    least = elastic.min_replicas or _fewest_nodes(options.get("nnodes", ""))
    if elastic.max_replicas not in (None, count):
        notes.append(f"elasticPolicy.maxReplicas: the job grows only to workers.count, which is {count}")

    # Kubeflow restarts pods and torchrun restarts ranks, so either may retry what the other does not.
    retries = [policy.backoff_limit, elastic.max_restarts, _number(options.get("max_restarts", ""))]
    never = policy.backoff_limit == 0 or role.restart_policy == "Never"
    limit = next(filter(None, retries), 0 if never else None)
    if limit:
        notes.append(
            f"the limit of {limit} restarts now counts failures in a row, and each restarts all pods"
        )
    if role.restart_policy in ("Always", "ExitCode"):
        notes.append(
            f"restartPolicy {role.restart_policy}: every failure is retried; see recovery.failOnExitCodes"
        )
    unused = {"": source, "elasticPolicy.": elastic, "runPolicy.": policy, "pytorchReplicaSpecs.*.": role}
    for path, part in (unused | {"runPolicy.schedulingPolicy.": policy.scheduling_policy}).items():
        notes += [f"spec.{path}{key}: left out, Drawbar has no such setting" for key in part.rest]

    workers = _set(
        count=count,
        min=least if least and least < count else None,
        gpusPerWorker=gpus or None,
        ranksPerWorker=_number(processes),
        resources=_set(**resources),
    )
    return _set(
        image=container.image,
        launch="PerPod",
        command=command,
        env=_environment(container, command, "Master" in source.pytorch_replica_specs, notes),
        workers=workers,
        podTemplate=_pod_template(role.template, container, notes),
        recovery=_set(maxConsecutiveFailures=limit),
        priorityClassName=policy.scheduling_policy.priority_class or pod.priority_class_name,
        suspend=policy.suspend or None,
        activeDeadlineSeconds=policy.active_deadline_seconds,
        ttlSecondsAfterFinished=policy.ttl_seconds_after_finished,
    )


def _common_role(source: Spec, notes: list[str]) -> tuple[Replicas, int]:
    """All of a TrainingJob's pods are alike, so one role stands for both."""
    roles = {name: role for name, role in source.pytorch_replica_specs.items() if role.replicas}
    if not roles:
        raise InvalidJob("spec.pytorchReplicaSpecs: it has no replicas")
    if len(roles) == 2:
        master, worker = (
            roles[name].model_dump(by_alias=True, exclude={"replicas"}) for name in ("Master", "Worker")
        )
        notes += [
            f"Master's {path} differs from Worker's, which all pods now get"
            for path in _differences(master, worker)
        ]
    return roles.get("Worker") or roles["Master"], sum(role.replicas for role in roles.values())


def _differences(first: Any, second: Any, path: str = "") -> Iterator[str]:
    if isinstance(first, dict) and isinstance(second, dict):
        for key in first | second:
            yield from _differences(first.get(key), second.get(key), f"{path}.{key}" if path else key)
    elif path.endswith(".containers") and len(first) == len(second):
        for index, pair in enumerate(zip(first, second, strict=True)):
            yield from _differences(pair[0], pair[1], f"{path}[{index}]")
    elif first != second:
        yield path


def _command(
    container: Container, entrypoint: list[str], notes: list[str]
) -> tuple[list[str], dict[str, str]]:
    command = [*(container.command or entrypoint or [UNKNOWN_ENTRYPOINT]), *container.args]
    if command[0] == UNKNOWN_ENTRYPOINT:
        notes.append(
            "the container has no command, and the image's entrypoint cannot be known from here: "
            f"give it with --entrypoint, or edit {UNKNOWN_ENTRYPOINT} in spec.command"
        )
    command, options = split_torchrun(command) or (command, {})
    if options:
        flags = ", ".join(f"--{name}" for name in options)
        notes.append(f"torchrun's {flags}: left out of the command, since Drawbar directs the rendezvous")
    return command, options


def _processes(source: Spec, container: Container, options: dict[str, str]) -> str:
    variables: dict[str, str] = {}
    for each in container.env:
        if "value" in each.rest:
            variables[each.name] = expand(str(each.rest["value"]), variables)
    if setting := source.nproc_per_node or source.elastic_policy.n_proc_per_node:
        variables["PET_NPROC_PER_NODE"] = str(setting)
    given = expand(options.get("nproc_per_node") or "$(PET_NPROC_PER_NODE)", variables)
    return "" if given == "$(PET_NPROC_PER_NODE)" else given


def _environment(container: Container, command: list[str], has_master: bool, notes: list[str]) -> list[Json]:
    overridden = _KUBEFLOW_VARIABLES if has_master else {}  # Kubeflow adds its own after the user's
    dropped = [
        each.name
        for each in container.env
        if each.name in overridden or _RENDEZVOUS_VARIABLE.fullmatch(each.name)
    ]
    notes += [f"env {name}: left out, since Drawbar directs the rendezvous" for name in dropped]
    own = {each.name: each.model_dump() for each in container.env if each.name not in dropped}
    # torchrun gives its processes these variables itself.
    needed = {
        name: {"name": name, "value": value}
        for name, value in _KUBEFLOW_VARIABLES.items()
        if name not in own and (split_torchrun(command) is None or f"$({name})" in str([command, own]))
    }
    return list((needed | own).values())


def _pod_template(template: Template, container: Container, notes: list[str]) -> Json:
    pod = template.spec.rest
    for key in [key for key in _NOT_IN_POD if key in pod]:
        del pod[key]
        notes.append(f"the pod's {key}: left out, {_NOT_IN_POD[key]}")
    containers = [{"name": names.CONTAINER, **container.rest}] if container.rest else []
    for other in template.spec.containers:
        if other is not container:
            if other.name == names.CONTAINER:
                raise InvalidJob(
                    f"rename the container {other.name}: Drawbar gives that name to the main one"
                )
            containers.append(other.model_dump(by_alias=True, exclude_unset=True))
    metadata = _set(labels=template.metadata.labels, annotations=template.metadata.annotations)
    return _set(metadata=metadata, spec=_set(containers=containers) | pod)


def _fewest_nodes(nnodes: str) -> int | None:
    fewest, elastic, _ = nnodes.partition(":")
    return _number(fewest) if elastic else None


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


def _set(**fields: Any) -> Json:
    """The fields that say something."""
    return {name: value for name, value in fields.items() if value not in (None, {}, [])}
