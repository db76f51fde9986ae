"""Sets labels on a node, from inside a pod."""

import json
import os
import ssl
import urllib.error
import urllib.request
from collections.abc import Mapping
from pathlib import Path

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

_TIMEOUT_SECONDS = 30


def api_server() -> str:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    return f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"


def publish(server: str, credentials: Path, node: str, labels: Mapping[str, str | None]) -> None:
    """Raises OSError with the server's reason."""
    request = urllib.request.Request(
        f"{server}/api/v1/nodes/{node}?fieldManager=drawbar-probe",
        data=json.dumps({"metadata": {"labels": labels}}).encode(),
        headers={
            # Read each time, because the kubelet replaces it.
            "Authorization": f"Bearer {(credentials / 'token').read_text().strip()}",
            "Content-Type": "application/merge-patch+json",
        },
        method="PATCH",
    )
    tls = ssl.create_default_context(cafile=credentials / "ca.crt")
    # Python 3.13 turns this on, and the authorities of many older clusters fail it.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
    )
    try:
        opener.open(request, timeout=_TIMEOUT_SECONDS).close()
    except urllib.error.HTTPError as error:
        raise OSError(f"{error.code} {error.read().decode(errors='replace').strip()}") from None
