"""Makes the pods of one grant, and first whatever they depend on."""

from collections.abc import Callable
from dataclasses import replace

from drawbar_api.job import TrainingJob
from drawbar_operator.control.context import Context
from drawbar_operator.kube.client import COMPUTE_DOMAINS, SERVICES, Json
from drawbar_operator.lifecycle import Create
from drawbar_operator.placement import Grant, shares_nvlink_domain
from drawbar_operator.pods import worker_template
from drawbar_operator.pods.worker import Gang, compute_domain, headless_service, worker_pod


async def prepare(context: Context, job: TrainingJob, grant: Grant, serial: str) -> Callable[[Create], Json]:
    api, nodes, namespace = context.api, context.cache.nodes, job.metadata.namespace
    if job.spec.launch == "PerPod":
        await api.ensure(SERVICES, namespace, headless_service(job))
    slots = grant.workers + grant.spares
    linked = (
        job.spec.workers.gpus_per_worker > 0
        and shares_nvlink_domain(nodes[slot.node] for slot in slots if slot.node in nodes)
        and await api.is_installed(COMPUTE_DOMAINS)
    )
    if linked:
        await api.ensure(COMPUTE_DOMAINS, namespace, compute_domain(job))

    # After an upgrade of the chart, a new pod must still run the same code as the ones that it joins.
    kept = {slot.pod for slot in slots}
    pods = context.cache.pods_by_job.get(job.metadata.uid, {}).values()
    image = next(
        (owned.image for owned in pods if owned.pod.name in kept), context.pod_settings.trainer_image
    )
    template = worker_template(job, replace(context.pod_settings, trainer_image=image))
    gang = Gang(serial, len(grant.workers), job.status.attempt + 1, linked)

    def pod_for(create: Create) -> Json:
        gds = create.node in nodes and nodes[create.node].gds
        return worker_pod(job, template, gang, create.name, create.index, create.node, gds)

    return pod_for


def no_pods(create: Create) -> Json:
    raise AssertionError(f"{create.name} is to be created without a grant")
