import re

import httpx
import msgspec
import pytest

from gateline.core.errors import CredentialError
from gateline.integrations.console import links, sessions
from gateline.integrations.console.identity import Identity
from gateline.integrations.console.sessions import SESSION_HEADER
from gateline.integrations.console.used_tokens import UsedTokenStore
from gateline.testing import Sandbox
from tests.deployment import wait_until
from tests.integrations.http.support import (
    PAYMENT_POLICY,
    build_auth_headers,
    create_payment_tools,
    serve_http_api,
)


@pytest.fixture(scope="module")
async def sandbox():
    async with (
        Sandbox(create_payment_tools([]), PAYMENT_POLICY) as sandbox,
        serve_http_api(sandbox) as sandbox.url,
    ):
        yield sandbox


@pytest.fixture
async def http_client(sandbox):
    async with httpx.AsyncClient(
        base_url=f"{sandbox.url}/console/api/", timeout=60, trust_env=False
    ) as client:
        yield client


def create_sign_in_token(credential):
    return links.create_sign_in_link(credential, "").partition("#sign-in=")[2]


async def sign_in(http, token):
    response = await http.post("session", json={"token": token})
    http.headers[SESSION_HEADER] = response.json().get("session", "")
    return response


async def test_a_link_works_once_and_only_for_its_person(sandbox, http_client):
    alice, bob = (sandbox.load_credential("approver", name=name) for name in ("alice", "bob"))
    token = create_sign_in_token(alice)
    for invalid_token in (
        token.replace(alice.id, bob.id),
        create_sign_in_token(sandbox.load_credential("harness")),
        "é",
        "",
    ):
        assert (await sign_in(http_client, invalid_token)).status_code == 401
    first = await sign_in(http_client, token)
    assert (await http_client.get("session")).json()["name"] == "alice"
    assert {"HttpOnly", "SameSite=lax"} <= set(first.headers["set-cookie"].split("; "))
    assert (await sign_in(http_client, token)).status_code == 401


def test_a_link_is_refused_when_expired_or_older_than_the_record_of_used_links(sandbox, monkeypatch):
    alice, used_tokens = sandbox.load_credential("approver", name="alice"), UsedTokenStore(None)
    now = links._get_time_ms()
    for issued_at, redeemed_at in (
        (used_tokens.start_time_ms - 1, now),
        (now, now + links.LINK_LIFETIME_MS + 1),
    ):
        monkeypatch.setattr(links, "_get_time_ms", iter((issued_at, redeemed_at)).__next__)
        with pytest.raises(CredentialError):
            links.redeem_token(create_sign_in_token(alice), alice, used_tokens)


async def test_a_session_its_used_link_and_its_sign_out_hold_on_a_new_server(sandbox, http_client):
    token = create_sign_in_token(sandbox.load_credential("approver", name="alice"))
    await sign_in(http_client, token)
    async with serve_http_api(sandbox) as replica_url:
        session_url = f"{replica_url}/console/api/session"
        assert (await http_client.get(session_url)).json()["name"] == "alice"
        assert (await http_client.post(session_url, json={"token": token})).status_code == 401
        assert (await http_client.delete(session_url)).is_success
    assert (await http_client.get("session")).status_code == 401


async def test_a_second_sign_in_keeps_the_first_session_until_it_expires(sandbox, http_client, monkeypatch):
    await sign_in(http_client, create_sign_in_token(sandbox.load_credential("approver", name="alice")))
    first_headers = {SESSION_HEADER: http_client.headers[SESSION_HEADER]}
    await sign_in(http_client, create_sign_in_token(sandbox.load_credential("approver", name="bob")))
    assert (await http_client.get("session", headers=first_headers)).json()["name"] == "alice"
    expiry_time = sessions._get_time() + sessions.SESSION_LIFETIME_SECONDS
    monkeypatch.setattr(sessions, "_get_time", lambda: expiry_time)
    assert (await http_client.get("session", headers=first_headers)).status_code == 401


async def test_a_credentials_holder_can_create_a_session_only_for_that_credential(sandbox, http_client):
    alice, auditor = sandbox.load_credential("approver", name="alice"), sandbox.load_credential("auditor")
    harness = sandbox.load_credential("harness")
    for holder, prefix, subject, expected_status in (
        (auditor, auditor, auditor, 200),
        (auditor, auditor, alice, 401),
        (auditor, alice, alice, 401),
        (harness, harness, harness, 401),
    ):
        claims = sessions._SessionClaims("id", Identity(subject.id, "x"), sessions._hash_cookie("c"), 1e12)
        ciphertext = sessions._create_cipher(holder).encrypt(msgspec.json.encode(claims)).decode()
        headers = {SESSION_HEADER: f"{prefix.id}.{ciphertext}", "Cookie": "gateline-browser=c"}
        assert (await http_client.get("session", headers=headers)).status_code == expected_status


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({SESSION_HEADER: ""}, 401),
        ({"Cookie": "other=1"}, 401),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "rebound.example"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({}, 200),
    ],
)
async def test_a_verdict_needs_cookie_token_and_the_consoles_own_origin(
    sandbox, http_client, headers, status
):
    parked = await sandbox.call("send_payment", {"payee": "Ada", "amount": 600}, idempotency_key=str(headers))
    await sign_in(http_client, create_sign_in_token(sandbox.load_credential("approver", name="bob")))
    verdict = {
        "decision": "approve",
        "digest": (await http_client.get(f"inbox/{parked.id}")).json()["digest"],
    }
    assert (await http_client.post(f"inbox/{parked.id}", json=verdict, headers=headers)).status_code == status
    assert (await sandbox.wait(parked)).ok == (status == 200)


async def test_an_auditor_has_no_inbox_and_another_tenant_sees_nothing(sandbox, http_client):
    parked = await sandbox.call("send_payment", {"payee": "Ada", "amount": 600}, idempotency_key="ours")
    await sign_in(http_client, create_sign_in_token(sandbox.load_credential("auditor")))
    assert [(await http_client.get(path)).status_code for path in ("inbox", "audit")] == [403, 200]
    await sign_in(http_client, create_sign_in_token(sandbox.load_credential("approver", "globex", "gina")))
    assert (await http_client.get(f"inbox/{parked.id}")).status_code == 404
    assert (await http_client.get(f"calls/{parked.id}")).status_code == 404
    assert (await http_client.get("audit")).json()["records"] == []
    await sign_in(http_client, create_sign_in_token(sandbox.load_credential("auditor", "globex")))
    assert {record["tenant"] for record in (await http_client.get("audit")).json()["records"]} == {"globex"}


@pytest.fixture(scope="module")
async def call_ids(sandbox):
    """Call ids by kind: three calls that are hidden from approvers, and two that are visible."""

    def send_payment(payee, amount, **options):
        return sandbox.call(
            "send_payment", {"payee": payee, "amount": amount}, idempotency_key=payee, **options
        )

    results = {
        "read": await sandbox.call("look_up", {"query": "private"}),
        "allowed": await send_payment("private allowed", 5),
        "denied": await send_payment("private denied", 5, context={"desk": "closed"}),
        "approved": await send_payment("approved", 600),
        "unknown": await send_payment("flaky", 5),
    }
    await sandbox.approve(results["approved"])
    assert (await sandbox.wait(results["approved"])).ok
    await sandbox.chain()
    return {name: result.id for name, result in results.items()}


@pytest.mark.parametrize(
    ("role", "name", "expected"),
    [
        ("approver", "alice", {"approved", "unknown"}),
        ("auditor", None, {"read", "allowed", "denied", "approved", "unknown"}),
    ],
)
async def test_an_approver_sees_only_calls_that_were_put_to_approvers(
    sandbox, http_client, call_ids, role, name, expected
):
    await sign_in(http_client, create_sign_in_token(sandbox.load_credential(role, name=name)))
    responses = {kind: await http_client.get(f"calls/{call_id}") for kind, call_id in call_ids.items()}
    assert {kind for kind, response in responses.items() if response.is_success} == expected
    assert ("receipt" in responses["approved"].text) == (role == "auditor")
    assert "payee" in responses["approved"].text
    listed = {record.get("call") for record in (await http_client.get("audit?limit=1000")).json()["records"]}
    assert {kind for kind, call_id in call_ids.items() if call_id in listed} == expected


async def test_an_approvers_secret_reads_no_other_call_through_the_http_api(sandbox, http_client, call_ids):
    paths = (await http_client.get(f"{sandbox.url}/openapi.json")).json()["paths"]
    headers = build_auth_headers(sandbox.load_credential("approver", name="alice"))
    for path in [path for path, methods in paths.items() if "get" in methods]:
        for kind in ("read", "allowed", "denied"):
            url = sandbox.url + re.sub(r"{\w+}", call_ids[kind], path)
            response = await http_client.get(url, params={"payloads": True}, headers=headers)
            assert "private" not in response.text, path
            assert not (response.is_success and call_ids[kind] in response.text), path


async def test_removing_an_approver_ends_the_session(sandbox, http_client):
    token = create_sign_in_token(await sandbox.operator.add_approver("acme", "carol"))

    async def can_sign_in():
        return (await sign_in(http_client, token)).is_success

    async def is_refused():
        return (await http_client.get("inbox")).status_code == 401

    await wait_until(can_sign_in)
    await sandbox.operator.remove_approver("acme", "carol")
    await wait_until(is_refused)


async def test_the_page_allows_no_inline_or_foreign_code_and_no_frame(sandbox, http_client):
    headers = (await http_client.get(sandbox.url)).headers
    policy = headers["content-security-policy"].split("; ")
    assert {"default-src 'none'", "script-src 'self'", "frame-ancestors 'none'"} <= set(policy)
    assert headers["referrer-policy"] == "no-referrer"
