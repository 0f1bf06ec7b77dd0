import csv
import re
from types import SimpleNamespace

import httpx
import orjson
import pytest

from gateline.core import ids
from gateline.testing import Sandbox
from tests.integrations.http.support import (
    PAYMENT_POLICY,
    build_auth_headers,
    create_payment_tools,
    serve_http_api,
)


@pytest.fixture(scope="module")
async def api():
    async with (
        Sandbox(create_payment_tools([]), PAYMENT_POLICY) as sandbox,
        serve_http_api(sandbox) as url,
        httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as client,
    ):
        client.headers.update(build_auth_headers(sandbox.load_credential("auditor")))
        calls = {}
        for agent in ("first", "second"):
            date = sandbox.now.date().isoformat()
            result = await sandbox.call("look_up", grant=await sandbox.grant(agent=agent))
            calls[agent] = SimpleNamespace(id=result.id, date=date)
            await sandbox.advance("48h")
        await sandbox.chain()
        yield SimpleNamespace(client=client, **calls)


async def export_call_ids(api, **parameters):
    response = await api.client.get("/v1/audit/export", params=parameters)
    response.raise_for_status()
    return {record["call"] for record in map(orjson.loads, response.iter_lines()) if "call" in record}


async def test_export_applies_its_filters(api):
    assert await export_call_ids(api) == {api.first.id, api.second.id}
    assert await export_call_ids(api, agent="first") == {api.first.id}
    assert await export_call_ids(api, since=api.second.date) == {api.second.id}
    assert await export_call_ids(api, since=api.first.date, until=api.first.date) == {api.first.id}
    assert await export_call_ids(api, outcome="DENIED") == set()


async def test_export_as_csv(api):
    response = await api.client.get("/v1/audit/export?format=csv&agent=second&type=finished")
    assert response.headers["content-type"].startswith("text/csv")
    assert [row["call"] for row in csv.DictReader(response.iter_lines())] == [api.second.id]


@pytest.mark.parametrize(
    "query", ["since=soon", "outcome=fine", "format=xml", "since=1h&until=2h", "agent=first&agent=second"]
)
async def test_invalid_export_filter_is_refused_before_the_response_starts(api, query):
    assert (await api.client.get(f"/v1/audit/export?{query}")).status_code == 422


async def test_every_route_refuses_an_unknown_query_parameter(api):
    paths = (await api.client.get("/openapi.json")).json()["paths"]
    routes = [(method, path) for path, operations in paths.items() for method in operations]
    routes += [("get", path) for path in ("/openapi.json", "/", "/console/api/audit", "/console/api/inbox")]
    for method, path in routes:
        url = re.sub(r"{\w+}", ids.generate_id(0), path)
        for name in ("agnet", "call_id"):
            response = await api.client.request(method, url, params={name: "x"})
            assert response.status_code == 422, path
            assert f"unknown query parameter '{name}'" in response.json()["error"]
