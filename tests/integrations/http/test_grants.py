import httpx

from gateline import ToolRegistry
from gateline.testing import Sandbox
from tests.integrations.http.support import build_auth_headers, serve_http_api
from tests.scenarios.test_issuers import SETTINGS, read_order


async def test_an_issuer_issues_delegates_and_ends_grants_within_its_profile():
    async with Sandbox(ToolRegistry([read_order]), settings=SETTINGS) as sandbox:
        credential = await sandbox.operator.issue_credential("issuer", prefix="ac", profiles=["support"])
        async with serve_http_api(sandbox) as url, httpx.AsyncClient(base_url=url) as client:

            async def post_body(path, caller=credential, **body):
                return await client.post(f"/v1/grants{path}", json=body, headers=build_auth_headers(caller))

            async def get_code(grant):
                return (await sandbox.call("read_order", grant=grant["token"])).code

            root = (await post_body("", agent="bot", tenant="acme", budget={"usd": 0.1}, ttl="5m")).json()
            child = (await post_body("/delegate", grant=root["token"], agent="researcher")).json()
            assert (await get_code(child), child["expires"]) == (None, root["expires"])
            refusals = [
                await post_body("", agent="bot", tenant="globex"),
                await post_body("", agent="bot", tenant="acme", budget={"usd": 51}),
                await post_body("", sandbox.load_credential("harness"), agent="bot"),
                await post_body("", agent="bot"),
                await post_body("/revoke", grant="junk"),
            ]
            assert [response.status_code for response in refusals] == [403, 403, 403, 422, 422]
            assert (await post_body("/close", grant=child["token"])).json() == {"id": child["id"]}
            assert (await get_code(child), await get_code(root)) == ("grant_expired", None)
            await post_body("/revoke", grant=root["token"])
            assert await get_code(root) == "grant_revoked"


async def test_a_harness_for_a_prefix_names_its_tenant_in_a_header():
    async with Sandbox(ToolRegistry([read_order])) as sandbox:
        headers = build_auth_headers(await sandbox.operator.issue_credential("harness", prefix="ac"))
        body = {"grant": await sandbox.grant(), "tool": "read_order"}
        async with serve_http_api(sandbox) as url, httpx.AsyncClient(base_url=url) as client:
            responses = [
                await client.post("/v1/calls", json=body, headers=headers | tenant_header)
                for tenant_header in ({"Gateline-Tenant": "acme"}, {"Gateline-Tenant": "globex"}, {})
            ]
    assert [response.status_code for response in responses] == [200, 401, 422]
    assert responses[0].json()["status"] == "OK"
