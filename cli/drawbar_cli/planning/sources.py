"""Where the nodes, pods and volumes come from: files, or the cluster."""

from collections import Counter
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

from drawbar_api.manifests import read_documents
from drawbar_cli.errors import BadInput
from drawbar_cli.kube import Kube, Refused
from drawbar_cli.planning.shapes import checked

Json = dict[str, Any]

_CLAIM, _VOLUME = "PersistentVolumeClaim", "PersistentVolume"
_COLLECTIONS = {
    _CLAIM: "/api/v1/namespaces/{namespace}/persistentvolumeclaims",
    _VOLUME: "/api/v1/persistentvolumes",
    "ServiceAccount": "/api/v1/namespaces/{namespace}/serviceaccounts",
    "PriorityClass": "/apis/scheduling.k8s.io/v1/priorityclasses",
    "RuntimeClass": "/apis/node.k8s.io/v1/runtimeclasses",
}
_CORE_KINDS = {
    *("ComponentStatus", "ConfigMap", "Endpoints", "Event", "LimitRange", "Namespace", "Node", "Pod"),
    *("PodTemplate", "ReplicationController", "ResourceQuota", "Secret", "Service", "ServiceAccount"),
    *(_CLAIM, _VOLUME),
}
_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"


class Sources:
    """With a file of nodes, no cluster is asked for anything."""

    def __init__(self, kube: Kube, job_file: str, nodes_file: str | None, pods_file: str | None) -> None:
        self._kube = kube
        self._nodes_file, self._pods_file = nodes_file, pods_file
        self.live = nodes_file is None
        paths = dict.fromkeys(path for path in (job_file, nodes_file, pods_file) if path is not None)
        self.documents = {path: read_documents(path) for path in paths}

    def nodes(self) -> Iterable[Json]:
        if self._nodes_file is None:
            return self._kube.list("/api/v1/nodes")
        return self._from_file(self._nodes_file, "Node")

    def pods(self) -> Iterable[Json]:
        if self._pods_file is not None:
            return self._from_file(self._pods_file, "Pod")
        if self._nodes_file is not None:
            return checked(self.documents[self._nodes_file], "Pod", self._nodes_file)
        return self._kube.list("/api/v1/pods", fieldSelector=_UNFINISHED)

    def storage(self, namespace: str, claim_name: str) -> tuple[Json | None, Json | None]:
        """A claim and its volume. A claim beside the job counts too, since it is applied with the job."""
        claim = self._find(_CLAIM, claim_name, namespace)
        volume_name = claim and claim["spec"].get("volumeName")
        return claim, self._find(_VOLUME, volume_name, None) if volume_name else None

    def lacks(self, kind: str, name: str, namespace: str | None) -> bool:
        """Whether the cluster surely has none, and none is applied with the job."""
        try:
            return self.live and self._find(kind, name, namespace) is None
        except Refused as error:
            if error.status not in (400, 403):  # a name that cannot be looked up, or no right to look
                raise
            return False

    def _find(self, kind: str, name: str, namespace: str | None) -> Json | None:
        collection = _COLLECTIONS[kind].format(namespace=quote(namespace or "", ""))
        if self.live and (found := self._kube.get(f"{collection}/{quote(name, '')}")):
            return found
        for path, documents in self.documents.items():
            for each in checked(documents, kind, path):
                # kubectl ignores a namespace on a kind that has none.
                is_here = namespace is None or each["metadata"].get("namespace") in (None, namespace)
                if is_here and each["metadata"]["name"] == name:
                    return each
        return None

    def _from_file(self, path: str, kind: str) -> list[Json]:
        documents = self.documents[path]
        found = checked(documents, kind, path)
        # A cluster may well have no pods.
        if not found and (documents or kind == "Node"):
            raise BadInput(f"{path}: no object of kind {kind}")
        for each in documents:
            # Passing over a misspelt Node would give a wrong plan without a word.
            if each.get("apiVersion") in ("v1", None) and each["kind"] not in _CORE_KINDS:
                raise BadInput(f"{path}: kind: v1 has no {each['kind']!r}")
        names = Counter((each["metadata"].get("namespace"), each["metadata"]["name"]) for each in found)
        if repeated := next((name for (_, name), count in names.items() if count > 1), None):
            raise BadInput(f"{path}: metadata.name: the {kind} {repeated!r} is listed twice")
        return found
