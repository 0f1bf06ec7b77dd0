import secrets

import httpx2
import pytest

from gateline.integrations.identity import service
from gateline.stages.issuer import sign_in_sessions
from tests.integrations.identity.servers import serve_console
from tests.integrations.identity.support import create_sandbox


@pytest.fixture
async def sandbox(provider):
    async with create_sandbox(provider.url) as sandbox:
        yield sandbox


@pytest.fixture
async def http(sandbox):
    async with serve_console(sandbox) as url, httpx2.AsyncClient(base_url=url) as http:
        yield http


async def send_payment(http, headers, payee="x", key=None):
    body = {"tool": "send_payment", "arguments": {"payee": payee, "amount": 1}}
    headers = headers | {"Idempotency-Key": key or secrets.token_hex()}
    return (await http.post("/v1/me/calls", json=body, headers=headers)).json()


async def test_access_token_is_good_only_for_the_persons_own_routes(http, provider):
    headers = provider.build_headers(groups=["support", "finance", "audit"])
    assert len((await http.get("/v1/me/tools", headers=headers)).json()) == 2
    for path in ("/v1/approvals", "/console/api/inbox", "/account/api/sessions"):
        assert (await http.get(path, headers=headers)).status_code == 401
    body = {"tool": "read_salary", "context": {"desk": "open"}}
    assert (await http.post("/v1/me/calls", json=body, headers=headers)).status_code == 422
    challenge = (await http.get("/v1/me/tools")).headers["www-authenticate"]
    assert (await http.get(challenge.split('"')[1])).json()["authorization_servers"] == [provider.url]
    response = await http.get("/v1/me/tools", headers=provider.build_headers(scope=""))
    assert response.status_code == 403 and "insufficient_scope" in response.headers["www-authenticate"]


async def test_each_conversation_has_its_own_labels(http, provider):
    first, second = (provider.build_headers() | {"Gateline-Session": name} for name in "ab")
    await http.post("/v1/me/calls", json={"tool": "read_salary"}, headers=first)
    assert (await send_payment(http, first))["code"] == "policy_denied"
    assert (await send_payment(http, second))["status"] == "OK"


async def test_person_cannot_fetch_join_withdraw_or_confirm_another_call(http, provider):
    ann, bob = provider.build_headers(), provider.build_headers("bob")
    parked = await send_payment(http, ann, "confirm", key="shared")
    answer = {"digest": parked["confirmation"]["digest"], "accept": True}
    for call_id in (parked["id"], parked["id"].partition(".")[0], "é"):
        for method, path, body in (
            ("GET", "", None),
            ("POST", "/withdraw", None),
            ("POST", "/confirm", answer),
        ):
            response = await http.request(method, f"/v1/me/calls/{call_id}{path}", json=body, headers=bob)
            assert response.status_code == 404
    retry = await send_payment(http, bob, "confirm", key="shared")
    assert not retry.get("confirmation") and not retry["approval_id"]
    for path, body in (("withdraw", None), ("confirm", answer)):
        await http.post(f"/v1/me/calls/{retry['id']}/{path}", json=body, headers=bob)
    assert (await http.get(f"/v1/me/calls/{parked['id']}", headers=ann)).json()[
        "status"
    ] == "APPROVAL_REQUIRED"
    confirmed = await http.post(f"/v1/me/calls/{parked['id']}/confirm", json=answer, headers=ann)
    assert confirmed.json()["output"] == "paid confirm"
    assert (await http.get(f"/v1/me/calls/{retry['id']}", headers=bob)).json()["output"] is None


async def test_owner_withdraws_on_another_replica_and_cannot_fetch_once_revoked(sandbox, http, provider):
    parked = await send_payment(http, headers := provider.build_headers(), "one")
    async with serve_console(sandbox) as other_url:
        response = await http.post(f"{other_url}/v1/me/calls/{parked['id']}/withdraw", headers=headers)
    assert response.json()["status"] == "DENIED"
    await sandbox.operator.revoke_person("ann", tenant="acme")
    assert (await http.get(f"/v1/me/calls/{parked['id']}", headers=headers)).status_code == 403


async def test_sessions_beyond_the_limit_get_no_grant_and_evict_nobody(sandbox, provider, monkeypatch):
    monkeypatch.setattr(sign_in_sessions, "MAX_SESSIONS", 1)
    monkeypatch.setattr(service, "_MAX_SESSIONS", 2)
    requests = [("bob", "a"), ("ann", "a"), ("ann", "b"), ("ann", "c"), ("bob", "a")]
    async with serve_console(sandbox) as url, httpx2.AsyncClient(base_url=url) as http:
        responses = [
            await http.get(
                "/v1/me/tools", headers=provider.build_headers(person) | {"Gateline-Session": name}
            )
            for person, name in requests
        ]
    assert [response.status_code for response in responses] == [200, 200, 403, 403, 200]
    assert "which is the limit" in responses[2].text
    assert len(await sandbox.operator.list_grants("acme")) == 2
