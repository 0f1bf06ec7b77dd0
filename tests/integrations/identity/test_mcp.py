import json

import httpx2
import pytest
from mcp import Client, MCPError

from tests.integrations.identity.servers import serve_mcp
from tests.integrations.identity.support import create_sandbox, open_sign_in_issuer, verify_chain
from tests.integrations.mcp.test_http import INITIALIZE_PARAMS
from tests.mcp_support.servers import get_result_fields, open_http_transport

INITIALIZE = {"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": INITIALIZE_PARAMS}


@pytest.fixture
async def sandbox(provider):
    async with create_sandbox(provider.url) as sandbox, serve_mcp(sandbox) as sandbox.url:
        yield sandbox


@pytest.fixture
async def http():
    async with httpx2.AsyncClient(headers={"Accept": "application/json, text/event-stream"}) as http:
        yield http


async def call_tool(url, token, name="send_payment", **arguments):
    """Return the refusal's code, or else the status."""
    arguments = {"payee": "x", "amount": 1} | arguments if name == "send_payment" else arguments
    async with Client(open_http_transport(url, token)) as client:
        fields = get_result_fields(await client.call_tool(name, arguments))
    return fields.get("code") or fields["status"]


async def test_challenges_lead_to_the_metadata_and_name_the_scope(sandbox, provider, http):
    async def send_request(headers):
        response = await http.post(sandbox.url, json=INITIALIZE, headers=headers)
        return response.status_code, response.headers.get("www-authenticate"), response.text

    metadata_url = sandbox.url.replace("/mcp", "/.well-known/oauth-protected-resource/mcp")
    parameters = f'resource_metadata="{metadata_url}", scope="gateline"'
    assert (await send_request({}))[:2] == (401, f"Bearer {parameters}")
    metadata = (await http.get(metadata_url)).json()
    assert (metadata["resource"], metadata["authorization_servers"]) == (sandbox.url, [provider.url])
    for claims, expected_status, error in (
        ({"aud": "x"}, 401, "invalid_token"),
        ({"scope": ""}, 403, "insufficient_scope"),
    ):
        status, challenge, _ = await send_request(provider.build_headers(**claims))
        assert (
            status == expected_status and f'error="{error}"' in challenge and challenge.endswith(parameters)
        )
    for groups, text in (
        (None, "no claim groups"),
        (["finance"], "gives a profile"),
        (["nowhere-readers"], "gives a profile"),
    ):
        status, challenge, body = await send_request(provider.build_headers(groups=groups))
        assert (status, challenge) == (403, None) and text in json.loads(body)["error"]["message"]
    assert (await send_request(provider.build_headers() | {"Gateline-Session": "x" * 200}))[0] == 400


async def test_outage_of_the_provider_is_not_a_challenge(sandbox, provider, http):
    provider.is_available = False
    response = await http.post(sandbox.url, json=INITIALIZE, headers=provider.build_headers())
    assert response.status_code == 503 and "www-authenticate" not in response.headers


async def test_each_person_gets_their_profile_and_tenant_and_the_token_is_not_stored(
    sandbox, provider, caplog
):
    caplog.set_level("DEBUG", "gateline")
    caplog.set_level("DEBUG", "mcp.server")
    tokens = [provider.sign_token("auth0|1"), provider.sign_token("bob", ["globex-readers"])]
    for token, expected_names in zip(tokens, [{"send_payment", "read_salary"}, {"read_salary"}], strict=True):
        async with Client(open_http_transport(sandbox.url, token)) as client:
            assert {tool.name for tool in (await client.list_tools()).tools} == expected_names
            assert not (await client.call_tool("read_salary", {})).is_error
    for tenant in ("acme", "globex"):
        (grant,) = await sandbox.operator.list_grants(tenant)
        assert (grant.agent, grant.on_behalf_of[:8]) == (
            "editor",
            {"acme": "auth0-1:", "globex": "bob"}[tenant],
        )
    topics = ("proposals", "grant-requests", "journal", "payloads.acme", "payloads.globex", "execute.desk")
    stored = [record.value or b"" for topic in topics for record in await sandbox.read_records(topic)]
    for token in tokens:
        assert token.split(".")[2] not in b"".join(stored).decode(errors="replace") + caplog.text


async def test_budget_and_labels_span_replicas_and_refreshed_tokens(sandbox, provider):
    async with serve_mcp(sandbox) as other_url:
        assert await call_tool(sandbox.url, provider.sign_token(jti="1"), amount=60) == "OK"
        assert (
            await call_tool(other_url, provider.sign_token(jti="2", azp="cli"), amount=61)
            == "budget_exceeded"
        )
        assert await call_tool(other_url, provider.sign_token("bob"), amount=60) == "OK"
        assert await call_tool(sandbox.url, provider.sign_token(), "read_salary") == "OK"
        assert await call_tool(other_url, provider.sign_token()) == "policy_denied"
        assert await call_tool(other_url, provider.sign_token(azp="cli")) == "OK"
        issuer = await open_sign_in_issuer(sandbox)
        for session in await issuer.list_sessions("ann"):
            await issuer.reset_session("ann", session["id"])
        for amount, url in enumerate((sandbox.url, other_url), 2):
            assert await call_tool(url, provider.sign_token(), amount=amount) == "OK"
    await verify_chain(sandbox)


async def test_revoked_person_is_refused_on_the_next_call_until_reinstated(sandbox, provider, http):
    async with Client(open_http_transport(sandbox.url, token := provider.sign_token())) as client:
        await client.call_tool("read_salary", {})
        await sandbox.operator.revoke_person("ann", tenant="acme")
        with pytest.raises(MCPError, match="ann is revoked"):
            await client.call_tool("read_salary", {})
    assert (
        await http.post(sandbox.url, json=INITIALIZE, headers=provider.build_headers())
    ).status_code == 403
    await sandbox.operator.reinstate_person("ann", tenant="acme")
    assert await call_tool(sandbox.url, token, "read_salary") == "OK"
