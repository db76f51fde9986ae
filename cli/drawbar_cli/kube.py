"""The cluster that kubectl would talk to, in raw JSON: the client's typed calls refuse legal objects."""

import functools
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import click

from drawbar_cli.errors import BadInput

Json = dict[str, Any]

_CONNECT_SECONDS = 10
_READ_SECONDS = 60
_PAGE = 1000
_MANAGER = "drawbar"  # Flux undoes the edits of a manager whose name starts with kubectl


class Refused(BadInput):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Kube:
    """Reads the kubeconfig on first use, so a command that works from files needs none."""

    def __init__(self, kubeconfig: str | None, context: str | None, namespace: str | None) -> None:
        self._kubeconfig = kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
        self._context = context
        self.given_namespace = namespace

    @functools.cached_property
    def _connection(self) -> tuple[Any, str]:
        from kubernetes import client
        from kubernetes.config import kube_config

        from drawbar_cli.kubeconfig import StrictLoader

        settings = client.Configuration(retries=False)
        try:
            paths = [path for path in self._kubeconfig.split(os.pathsep) if not _is_empty(path)]
            merger = kube_config.KubeConfigMerger(os.pathsep.join(paths))
            if merger.config is None:
                raise BadInput(f"no kubeconfig at {self._kubeconfig}: set KUBECONFIG or give --kubeconfig")
            # kubectl takes the first file's, and the Python client the last's.
            current = (config.get("current-context") for config in merger.config_files.values())
            context = self._context or next(filter(None, current), None)
            loader = StrictLoader(merger.config, context, config_base_path=None)
            loader.load_and_set(settings)
        except BadInput:
            raise
        except Exception as error:  # a damaged kubeconfig raises whatever it happens to run into
            raise BadInput(f"cannot use the kubeconfig {self._kubeconfig}: {error}") from None
        return client.ApiClient(settings), loader.current_context["context"].get("namespace") or "default"

    @property
    def namespace(self) -> str:
        return self.given_namespace or self._connection[1]

    def get(self, path: str) -> Json | None:
        """None if there is no such object."""
        try:
            return self._json("GET", path, {})
        except Refused as error:
            if error.status == 404:
                return None
            raise

    def list(self, path: str, **query: str) -> Iterator[Json]:
        more: Json = {}
        while True:
            page = self._json("GET", path, query | {"limit": _PAGE} | more)
            yield from page["items"] or ()
            if not (token := page["metadata"].get("continue")):
                return
            more = {"continue": token}

    def patch(self, path: str, merge_patch: Json) -> Json:
        return self._json("PATCH", path, {"fieldValidation": "Strict", "fieldManager": _MANAGER}, merge_patch)

    def lines(self, path: str, **query: str) -> Iterator[str]:
        """A text answer as it arrives, such as a pod's log. Only one that is followed may pause for long."""
        with self._answer("GET", path, query, None, None if "follow" in query else _READ_SECONDS) as response:
            for line in response:
                yield line.decode(errors="replace").removesuffix("\n")

    def _json(self, method: str, path: str, query: Json, body: Json | None = None) -> Json:
        with self._answer(method, path, query, body, _READ_SECONDS) as response:
            try:
                answer: Json = json.loads(response.data)
            except ValueError:
                raise BadInput(f"the answer for {path} is not JSON: is this a Kubernetes API?") from None
            return answer

    @contextmanager
    def _answer(
        self, method: str, path: str, query: Json, body: Json | None, read_seconds: float | None
    ) -> Iterator[Any]:
        from kubernetes.client import ApiException
        from urllib3.exceptions import HTTPError

        api = self._connection[0]
        headers = {"Content-Type": "application/merge-patch+json"} if body else {}
        request = api.param_serialize(
            method, path, None, [*query.items()], headers, auth_settings=["BearerToken"]
        )
        try:
            timeouts = (_CONNECT_SECONDS, read_seconds)
            with api.call_api(*request[:3], body, _request_timeout=timeouts).response as response:
                if response.status >= 300:
                    raise Refused(response.status, _message(response))
                yield response
        except (HTTPError, ApiException) as error:
            raise BadInput(f"cannot reach the cluster at {api.configuration.host}: {error}") from None


def _is_empty(path: str) -> bool:
    """kubectl passes over such a file, and the Python client refuses it."""
    with suppress(OSError, RuntimeError):  # the second is for ~name with no such user
        file = Path(path).expanduser()
        return file.is_file() and not file.read_bytes().strip()
    return False


def _message(response: Any) -> str:
    try:
        return f"the cluster answered: {json.loads(response.data)['message']}"
    except (KeyError, TypeError, ValueError):
        return f"the cluster answered: {response.status} {response.reason}"


def cluster_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds kubectl's options for choosing a cluster, and passes the command a `kube` in their place."""

    @click.option("-n", "--namespace", help="Default: that of the kubeconfig's context.")
    @click.option("--context", help="The kubeconfig's context to use.")
    @click.option("--kubeconfig", metavar="FILE", help="Default: $KUBECONFIG, or ~/.kube/config.")
    @functools.wraps(command)
    def with_kube(namespace: str | None, context: str | None, kubeconfig: str | None, **others: Any) -> None:
        command(kube=Kube(kubeconfig, context, namespace), **others)

    return with_kube
