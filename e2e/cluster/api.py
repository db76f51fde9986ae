"""Calls to the API server that cost no process start."""

import json
import ssl
import tempfile
import urllib.error
import urllib.request
from base64 import b64decode
from pathlib import Path
from typing import Any, Self

import yaml

from e2e.cluster.shell import ClusterError

MERGE_PATCH = "application/merge-patch+json"


class ApiError(ClusterError):
    def __init__(self, request: str, status: int, body: str) -> None:
        super().__init__(f"{request}: {status} {body}")
        self.status = status
        self.body = body


class Api:
    def __init__(self, url: str, tls: ssl.SSLContext, token: str | None = None) -> None:
        self.url = url
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        # The server is on loopback, so a proxy from the environment must not be used.
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
        )

    @classmethod
    def from_kubeconfig(cls, path: Path) -> Self:
        """Reads the kubeconfigs that the providers write: a token, or a client certificate."""
        config = yaml.safe_load(path.read_text())
        cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
        tls = ssl.create_default_context(cadata=b64decode(cluster["certificate-authority-data"]).decode())
        if "client-key-data" in user:
            with tempfile.NamedTemporaryFile() as pair:
                pair.write(b64decode(user["client-certificate-data"]) + b64decode(user["client-key-data"]))
                pair.flush()
                tls.load_cert_chain(pair.name)
        return cls(cluster["server"], tls, user.get("token"))

    def request(self, method: str, path: str, body: Any = None, content_type: str | None = None) -> Any:
        """Returns the decoded JSON, or the text of another answer. A PATCH is a merge patch by default."""
        content_type = content_type or (MERGE_PATCH if method == "PATCH" else "application/json")
        request = urllib.request.Request(
            self.url + path,
            data=None if body is None else json.dumps(body).encode(),
            headers={**self._headers, "Content-Type": content_type},
            method=method,
        )
        try:
            with self._opener.open(request, timeout=60) as response:
                if response.headers.get_content_type() == "application/json":
                    return json.load(response)
                return response.read().decode(errors="replace")
        except urllib.error.HTTPError as error:
            raise ApiError(f"{method} {path}", error.code, error.read().decode(errors="replace")) from None

    def get(self, path: str) -> Any:
        """The object at `path`, or None if there is none."""
        try:
            return self.request("GET", path)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def is_ready(self) -> bool:
        try:
            self.request("GET", "/readyz")
        except (OSError, ApiError):
            return False
        return True
