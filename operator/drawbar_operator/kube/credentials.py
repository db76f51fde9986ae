"""How the operator and the agents prove to each other who they are."""

import base64

from drawbar_api.names import TOKEN_AUDIENCE
from drawbar_operator.channel import tls
from drawbar_operator.kube.client import SECRETS, TOKEN_REVIEWS, Api

_POD_UID = "authentication.kubernetes.io/pod-uid"


async def operator_identity(api: Api, namespace: str, name: str) -> tls.Identity:
    """Issued once and kept in a Secret, which no upgrade or rendering of the chart touches."""
    secret = await api.find(SECRETS, namespace, name)
    if secret is None:
        identity = tls.issue()
        data = {"tls.crt": identity.certificate, "tls.key": identity.key}
        body = {"metadata": {"name": name}, "type": "kubernetes.io/tls", "stringData": data}
        secret = await api.create(SECRETS, namespace, body)
    return tls.Identity(*(base64.b64decode(secret["data"][key]).decode() for key in ("tls.crt", "tls.key")))


async def pod_of_token(api: Api, token: str) -> str | None:
    """The UID of the pod that a token of Drawbar's audience is bound to."""
    if not token:
        return None
    review = await api.create(TOKEN_REVIEWS, "", {"spec": {"token": token, "audiences": [TOKEN_AUDIENCE]}})
    status = review["status"]
    if not status.get("authenticated") or TOKEN_AUDIENCE not in status.get("audiences", []):
        return None
    return next(iter(status["user"].get("extra", {}).get(_POD_UID, [])), None)
