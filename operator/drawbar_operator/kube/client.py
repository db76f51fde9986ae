"""Raw JSON through the kubernetes client: its typed calls are slow, and reject some legal pods."""

import json
import os
import urllib.request
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlencode

import aiohttp
from kubernetes.aio import client, config

from drawbar_api import names
from drawbar_operator.metrics.vitals import Vitals

Json = dict[str, Any]

MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"
JSON_PATCH = "application/json-patch+json"
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
_PAGE = 500


@dataclass(frozen=True)
class Resource:
    api_version: str
    plural: str

    @property
    def root(self) -> str:
        return f"/apis/{self.api_version}" if "/" in self.api_version else f"/api/{self.api_version}"

    def path(self, namespace: str = "", name: str = "") -> str:
        scope = f"/namespaces/{quote(namespace, safe='')}" if namespace else ""
        return f"{self.root}{scope}/{self.plural}" + (f"/{quote(name, safe='')}" if name else "")


JOBS = Resource(names.API_VERSION, names.PLURAL)
PODS = Resource("v1", "pods")
NODES = Resource("v1", "nodes")
EVENTS = Resource("v1", "events")
SECRETS = Resource("v1", "secrets")
SERVICES = Resource("v1", "services")
CLAIMS = Resource("v1", "persistentvolumeclaims")
VOLUMES = Resource("v1", "persistentvolumes")
PRIORITY_CLASSES = Resource("scheduling.k8s.io/v1", "priorityclasses")
LEASES = Resource("coordination.k8s.io/v1", "leases")
TOKEN_REVIEWS = Resource("authentication.k8s.io/v1", "tokenreviews")
COMPUTE_DOMAINS = Resource("resource.nvidia.com/v1beta1", "computedomains")


class ApiError(OSError):
    """`code` is 0 when the server gave no answer."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code, self.message = code, message

    @property
    def is_refusal(self) -> bool:
        """The server understood, and would say the same again."""
        return self.code in (400, 403, 413, 422)

    @property
    def is_server_fault(self) -> bool:
        return self.code >= 500


async def load_configuration() -> Any:
    configuration = client.Configuration()
    if not urllib.request.getproxies().keys() & {"http", "https"}:
        # Or aiohttp looks for a proxy again, in a thread, at every request.
        configuration.client_session_kwargs = {"trust_env": False}
    if "KUBECONFIG" in os.environ:
        await config.load_kube_config(os.environ["KUBECONFIG"], client_configuration=configuration)
    else:
        config.load_incluster_config(configuration)
    return configuration


class Api:
    def __init__(
        self, configuration: Any, vitals: Vitals, may_write: Callable[[], bool] = lambda: True
    ) -> None:
        self._client = client.ApiClient(configuration)
        self._vitals, self._may_write = vitals, may_write

    async def close(self) -> None:
        await self._client.close()

    async def request(
        self,
        method: str,
        resource: Resource,
        path: str,
        body: Any = None,
        query: dict[str, Any] | None = None,
        headers: dict[str, str] | None = None,
        timeout: float = 30,
    ) -> Json:
        if method != "GET" and not self._may_write():
            raise ApiError(0, "this operator no longer holds the Lease")
        url = self._client.configuration.host + path + (f"?{urlencode(query)}" if query else "")
        headers = {"Accept": "application/json", "User-Agent": "drawbar", **(headers or {})}
        # Rereads the token, which rotates.
        await self._client.update_params_for_auth(headers, [], ["BearerToken"], path, method, None)
        code = 0
        try:
            response = await self._client.call_api(method, url, headers, body, _request_timeout=timeout)
            data, code = await response.read(), response.status
        except (aiohttp.ClientError, OSError) as error:
            raise ApiError(0, f"{method} {path}: {error or type(error).__name__}") from None
        finally:
            self._vitals.api_requests.labels(method, resource.plural, code).inc()
        if code >= 400:
            is_status = response.response.content_type == "application/json"
            raise ApiError(code, json.loads(data)["message"] if is_status else data.decode(errors="replace"))
        result: Json = json.loads(data)
        return result

    async def find(self, resource: Resource, namespace: str, name: str) -> Json | None:
        return await self._unless_missing("GET", resource, resource.path(namespace, name))

    async def is_installed(self, resource: Resource) -> bool:
        group = await self._unless_missing("GET", resource, resource.root)
        return any(entry["name"] == resource.plural for entry in (group or {}).get("resources", []))

    async def create(self, resource: Resource, namespace: str, body: Json, dry_run: bool = False) -> Json:
        query = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        return await self.request("POST", resource, resource.path(namespace), body, query)

    async def ensure(self, resource: Resource, namespace: str, body: Json) -> None:
        try:
            await self.create(resource, namespace, body)
        except ApiError as error:
            if error.code != 409:
                raise

    async def patch(self, resource: Resource, path: str, body: Any, kind: str) -> Json | None:
        return await self._unless_missing("PATCH", resource, path, body, headers={"Content-Type": kind})

    async def delete(self, resource: Resource, namespace: str, name: str, options: Json) -> Json | None:
        return await self._unless_missing("DELETE", resource, resource.path(namespace, name), options)

    async def pages(self, resource: Resource, metadata_only: bool = False) -> AsyncIterator[Json]:
        query: dict[str, Any] = {"limit": _PAGE}
        headers = {"Accept": _METADATA_ONLY} if metadata_only else None
        while True:
            page = await self.request("GET", resource, resource.path(), None, query, headers, timeout=120)
            yield page
            if not page["metadata"].get("continue"):
                return
            query["continue"] = page["metadata"]["continue"]

    async def _unless_missing(self, *arguments: Any, **options: Any) -> Json | None:
        try:
            return await self.request(*arguments, **options)
        except ApiError as error:
            if error.code == 404:
                return None
            raise
