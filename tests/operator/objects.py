"""Objects as the API server sends them."""

from drawbar_operator.pods import PodSettings, worker_template
from drawbar_operator.pods.worker import Gang, worker_pod
from tests.api.jobs import job, patched

TIME = "2027-01-05T10:00:00Z"


def stored(raw, uid, version=1):
    metadata = {"uid": uid, "resourceVersion": str(version), "creationTimestamp": TIME}
    return patched(raw, {"metadata": metadata})


def pod(uid="pod-uid", version=1, **patch):
    """Worker 1 of the job `job`, just created for the node n0."""
    owner = job(workers={"gpusPerWorker": 1})
    raw = worker_pod(owner, worker_template(owner, PodSettings()), Gang("", 2, 1), "job-1", 1, "n0", False)
    return patched(stored(raw, uid, version), patch)


def node(name, **labels):
    status = {"allocatable": {"nvidia.com/gpu": "1"}, "conditions": [{"type": "Ready", "status": "True"}]}
    return {"metadata": {"name": name, "labels": labels}, "status": status}
