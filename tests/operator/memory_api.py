"""An API server in a dictionary, for what a real one cannot do on cue: lag, hang and refuse.

It keeps resource versions and generations. It has no scheduler, kubelet or garbage collector.
"""

import asyncio
import copy
import json
import time
import uuid

from drawbar_api.units import format_time
from drawbar_operator.kube.client import JSON_PATCH, STRATEGIC_PATCH, Api, ApiError
from tests.api.jobs import patched


class MemoryApi(Api):
    def __init__(self, shared_with=None):
        self.objects = shared_with.objects if shared_with else {}  # by resource and path
        self._versions = shared_with._versions if shared_with else [0]
        self.writes = []
        self.hangs = False
        self.refuse = lambda method, resource, body: None
        self.watch = lambda resource, raw, deleted: None

    def all(self, resource):
        return [raw for (kind, _), raw in self.objects.items() if kind == resource]

    def get(self, resource, name, namespace="default"):
        return self.objects.get((resource, resource.path(namespace, name)))

    def add(self, resource, raw, namespace="default"):
        born = {"uid": str(uuid.uuid4()), "generation": 1, "creationTimestamp": format_time(time.time())}
        return self._store(resource, patched(raw, {"metadata": born | {"namespace": namespace or None}}))

    def edit(self, resource, raw, patch):
        current = self.objects[_key(resource, raw)]
        generation = current["metadata"]["generation"] + ("spec" in patch)
        return self._store(
            resource, patched(patched(current, patch), {"metadata": {"generation": generation}})
        )

    def remove(self, resource, raw):
        self.watch(resource, self.objects.pop(_key(resource, raw)), True)

    def _store(self, resource, raw):
        self._versions[0] += 1
        raw = patched(raw, {"metadata": {"resourceVersion": str(self._versions[0])}})
        self.objects[_key(resource, raw)] = raw
        self.watch(resource, raw, False)
        return raw

    async def request(self, method, resource, path, body=None, query=None, headers=None, timeout=30):
        await asyncio.sleep(timeout if self.hangs else 0.01)
        if self.hangs:
            raise ApiError(0, "no answer")
        if error := self.refuse(method, resource, body):
            raise error
        body = json.loads(json.dumps(body, allow_nan=False))
        if "dryRun" in (query or {}):
            return body
        if method != "GET":
            self.writes.append((method, resource, body))
        return copy.deepcopy(self._answer(method, resource, path, body, (headers or {}).get("Content-Type")))

    def _answer(self, method, resource, path, body, kind):
        if method == "POST":
            if (resource, f"{path}/{body['metadata']['name']}") in self.objects:
                raise ApiError(409, "already exists")
            return self.add(resource, body, path.split("/")[-2])
        if path == resource.path():
            return {"items": self.all(resource), "metadata": {"resourceVersion": str(self._versions[0])}}
        current = self.objects.get((resource, path.removesuffix("/status")))
        if current is None:
            raise ApiError(404, "not found")
        if method == "GET":
            return current
        if method == "DELETE":
            self.remove(resource, current)
            return {"kind": "Status"}
        if kind == JSON_PATCH:
            version, status = (operation["value"] for operation in body)
            body = patched(current, {"metadata": {"resourceVersion": version}}) | {"status": status}
        elif kind == STRATEGIC_PATCH:
            body = patched(current, {"spec": {"schedulingGates": None}})
        elif method == "PATCH":
            body = patched(current, body)
        if body["metadata"]["resourceVersion"] != current["metadata"]["resourceVersion"]:
            raise ApiError(409, "the object has been modified")
        return self._store(resource, body)


def _key(resource, raw):
    return resource, resource.path(raw["metadata"].get("namespace", ""), raw["metadata"]["name"])
