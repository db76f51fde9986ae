"""The real client, against a web server on loopback."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from kubernetes.aio import client

from drawbar_api.names import TOKEN_AUDIENCE
from drawbar_operator.channel import tls
from drawbar_operator.kube.client import PODS, Api, ApiError
from drawbar_operator.kube.credentials import operator_identity, pod_of_token
from drawbar_operator.metrics.vitals import Vitals
from tests.tables import table

ROOT = tls.issue().certificate  # quicker to load than the system's
BOUND = {"extra": {"authentication.kubernetes.io/pod-uid": ["pod-uid"]}}


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def ask(question, *answers, leading=True):
    """Returns the client's result, and the requests that it sent."""
    requests, pending = [], list(answers)

    async def answer(request):
        requests.append((request.method, request.raw_path))
        return pending.pop(0)

    async def run():
        async with RawTestServer(answer, host="127.0.0.1") as server:
            configuration = client.Configuration(host=f"http://127.0.0.1:{server.port}", ca_cert_data=ROOT)
            api = Api(configuration, Vitals(), lambda: leading)
            try:
                return await question(api)
            except ApiError as error:
                return error
            finally:
                await api.close()

    return asyncio.run(run()), requests


def test_an_operator_that_has_lost_the_lease_reads_but_sends_no_write():
    assert ask(lambda api: api.find(PODS, "a", "b"), web.json_response({"x": 1}), leading=False)[0] == {
        "x": 1
    }

    error, requests = ask(lambda api: api.create(PODS, "a", {}), leading=False)
    assert "Lease" in error.message and not requests


def test_a_name_cannot_reach_outside_its_namespace():
    missing = web.json_response({"message": "not found"}, status=404)

    found, requests = ask(lambda api: api.find(PODS, "a", "../../b/pods/c?x"), missing)

    assert (found, requests) == (None, [("GET", "/api/v1/namespaces/a/pods/..%2F..%2Fb%2Fpods%2Fc%3Fx")])


@pytest.mark.parametrize("code, is_refusal", [(403, True), (422, True), (429, False), (503, False)])
def test_an_error_carries_the_servers_words_and_whether_to_try_again(code, is_refusal):
    for answer in (web.json_response({"message": "why"}, status=code), web.Response(text="why", status=code)):
        error, requests = ask(lambda api: api.create(PODS, "a", {}), answer)

        assert (error.code, error.message, error.is_refusal) == (code, "why", is_refusal)
        assert requests == [("POST", "/api/v1/namespaces/a/pods?fieldValidation=Strict")]


@table(
    "review, uid",
    {
        "a pod's, for Drawbar": (
            {"authenticated": True, "audiences": [TOKEN_AUDIENCE], "user": BOUND},
            "pod-uid",
        ),
        "a pod's, for the API server": ({"authenticated": True, "audiences": ["api"], "user": BOUND}, None),
        "bound to no pod": ({"authenticated": True, "audiences": [TOKEN_AUDIENCE], "user": {}}, None),
        "not valid": ({"error": "expired"}, None),
    },
)
def test_the_pod_of_a_token_that_is(review, uid):
    assert ask(lambda api: pod_of_token(api, "token"), web.json_response({"status": review}))[0] == uid


def test_a_certificate_that_exists_is_never_issued_again():
    secret = web.json_response({"data": {"tls.crt": "Y2VydA==", "tls.key": "a2V5"}})

    identity, requests = ask(lambda api: operator_identity(api, "system", "tls"), secret)

    assert (identity.certificate, identity.key, len(requests)) == ("cert", "key", 1)
