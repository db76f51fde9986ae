"""What the operator knows of the cluster, cut down to what it needs.

Watches, lists and the answers to its own writes all arrive here, in any order. Resource versions
decide which is newest, so a write counts at once and a late event never takes it back.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from drawbar_api.job import InvalidJob, TrainingJob, parse_job
from drawbar_operator.kube.client import JOBS, NODES, PODS, Json, Resource
from drawbar_operator.kube.pod_view import OwnedPod, read_owned_pod
from drawbar_operator.placement import Node, Usage, read_node, read_pod
from drawbar_operator.settings import Settings

log = logging.getLogger(__name__)

WATCHED = (JOBS, PODS, NODES)
# Longer than any answer that is still on its way.
_REMEMBER_DELETED_SECONDS = 300


@dataclass(frozen=True)
class StoredJob:
    job: TrainingJob
    invalid: str | None = None  # why the spec cannot be read; `job` then has a stand-in


def _salvaged_spec(raw: Json) -> Json:
    """For a job whose last readable spec is not known. Ranks that still run must keep their time limits."""
    spec: Json = {"command": ["false"]}
    if not raw.get("status", {}).get("attempt"):
        return spec
    for section in ("checkpoint", "recovery"):
        with suppress(KeyError, InvalidJob):
            wider = spec | {section: raw["spec"][section]}
            parse_job(raw | {"spec": wider})
            spec = wider
    return spec


class Cache:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._levels = settings, settings.level_keys()
        self.jobs: dict[str, StoredJob] = {}
        self.nodes: dict[str, Node] = {}
        self.usage: dict[str, Usage] = {}
        self.pods: dict[str, OwnedPod] = {}
        self.pods_by_job: defaultdict[str, dict[str, OwnedPod]] = defaultdict(dict)
        self.on_job_change: Callable[[str], None] = lambda uid: None
        self.on_room_change: Callable[[], None] = lambda: None
        self._versions: dict[Resource, dict[str, int]] = {resource: {} for resource in WATCHED}
        self._deleted: dict[str, float] = {}
        self._node_uids: dict[str, str] = {}

    def is_behind(self, resource: Resource, uid: str, version: int) -> bool:
        return uid not in self._deleted and self._versions[resource].get(uid, -1) < version

    def put(self, resource: Resource, raw: Json) -> None:
        uid, version = raw["metadata"]["uid"], int(raw["metadata"]["resourceVersion"])
        if not self.is_behind(resource, uid, version):
            return
        self._versions[resource][uid] = version
        try:
            {JOBS: self._put_job, PODS: self._put_pod, NODES: self._put_node}[resource](uid, raw)
        except Exception:
            log.exception("Cannot read %s %s", resource.plural, raw["metadata"]["name"])

    def remove(self, resource: Resource, uid: str) -> None:
        self._versions[resource].pop(uid, None)
        self._deleted.setdefault(uid, time.monotonic())
        if self.jobs.pop(uid, None):
            self.on_job_change(uid)
        if owned := self.pods.get(uid):
            # Its job may not have seen it go yet, nor read its agent's last report.
            self._store_pod(replace(owned, pod=replace(owned.pod, gone=True)))
        name = self._node_uids.pop(uid, None)
        if name and name not in self._node_uids.values():
            del self.nodes[name]
        if self.usage.pop(uid, None) or name:
            self.on_room_change()

    def keep_only(self, resource: Resource, listed: set[str], list_version: int) -> None:
        """A watch that had to list again does not tell what was deleted meanwhile."""
        versions = self._versions[resource]
        for uid in [
            uid for uid, version in versions.items() if uid not in listed and version <= list_version
        ]:
            self.remove(resource, uid)

    def forget_pods(self, uids: Iterable[str]) -> None:
        for uid in uids:
            if owned := self.pods.pop(uid, None):
                del self.pods_by_job[owned.job_uid][uid]
                if not self.pods_by_job[owned.job_uid]:
                    del self.pods_by_job[owned.job_uid]

    def forget_long_deleted(self) -> None:
        horizon = time.monotonic() - _REMEMBER_DELETED_SECONDS
        expired = [uid for uid, when in self._deleted.items() if when < horizon]
        self.forget_pods(expired)
        for uid in expired:
            del self._deleted[uid]

    def _put_job(self, uid: str, raw: Json) -> None:
        if not self._settings.serves(raw["metadata"]["namespace"]):
            return
        try:
            self.jobs[uid] = StoredJob(parse_job(raw))
        except InvalidJob as error:
            known = self.jobs.get(uid)
            stand_in = known.job.spec.to_json() if known else _salvaged_spec(raw)
            self.jobs[uid] = StoredJob(parse_job(raw | {"spec": stand_in}), str(error))
        self.on_job_change(uid)

    def _put_pod(self, uid: str, raw: Json) -> None:
        usage = read_pod(raw)
        if self.usage.get(uid) != usage:
            if usage:
                self.usage[uid] = usage
            else:
                del self.usage[uid]
            self.on_room_change()
        owned = read_owned_pod(raw)
        if owned and owned != self.pods.get(uid):
            self._store_pod(owned)
        elif owned is None and (disowned := self.pods.get(uid)):
            self._store_pod(replace(disowned, pod=replace(disowned.pod, gone=True)))

    def _store_pod(self, owned: OwnedPod) -> None:
        self.forget_pods([owned.uid])  # its owner may have been changed
        self.pods[owned.uid] = self.pods_by_job[owned.job_uid][owned.uid] = owned
        self.on_job_change(owned.job_uid)

    def _put_node(self, uid: str, raw: Json) -> None:
        node = read_node(raw, self._levels)
        self._node_uids[uid] = node.name
        if self.nodes.get(node.name) != node:
            self.nodes[node.name] = node
            self.on_room_change()
