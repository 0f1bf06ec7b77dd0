"""A client on a revision with sessions, whose requests are spread over two replicas."""

import asyncio
import itertools

import httpx2
import pytest
from mcp import Client, types
from mcp.client.streamable_http import streamable_http_client

from gateline.client.gateway import Gateway
from gateline.core import ids
from tests.integrations.identity.servers import serve_mcp
from tests.integrations.identity.support import create_sandbox, verify_chain
from tests.integrations.mcp.test_http import INITIALIZE_PARAMS
from tests.mcp_support.servers import get_result_fields

PAYMENT = {"name": "send_payment", "arguments": {"payee": "x", "amount": 1}}
ACCEPTED = types.ElicitResult(action="accept", content={"confirm": True})


@pytest.fixture
async def sandbox(provider):
    async with (
        create_sandbox(provider.url) as sandbox,
        serve_mcp(sandbox) as url,
        serve_mcp(sandbox) as other_url,
    ):
        sandbox.urls = [url, other_url]
        yield sandbox


@pytest.fixture
async def send_message(sandbox, provider):
    """Sends a message in one session that was opened at the first replica."""
    async with httpx2.AsyncClient(
        headers={"Accept": "application/json, text/event-stream"}, timeout=60
    ) as http:

        def send_message(replica=0, person="ann", headers=(), **message):
            headers = provider.build_headers(person) | dict(headers)
            return http.post(sandbox.urls[replica], json={"jsonrpc": "2.0", **message}, headers=headers)

        response = await send_message(id=0, method="initialize", params=INITIALIZE_PARAMS)
        http.headers["mcp-session-id"] = response.headers["mcp-session-id"]
        http.headers["mcp-protocol-version"] = response.json()["result"]["protocolVersion"]
        yield send_message


async def call_with_confirmation(urls, provider, answer_request):
    """Each request goes to the next of `urls`, so an answer goes to another replica than its call."""
    url_cycle = itertools.cycle(urls)

    async def route_request(request):
        if request.method == "POST":
            request.url = httpx2.URL(next(url_cycle))

    async with (
        httpx2.AsyncClient(
            headers=provider.build_headers(), event_hooks={"request": [route_request]}, timeout=60
        ) as http,
        Client(
            streamable_http_client(urls[0], http_client=http),
            mode="legacy",
            elicitation_callback=answer_request,
        ) as client,
    ):
        return get_result_fields(await client.call_tool("send_payment", {"payee": "confirm", "amount": 1}))


async def list_started_people(sandbox):
    await sandbox.wait_until_idle()
    return [record["on_behalf_of"] for record in await sandbox.chain() if record["type"] == "started"]


@pytest.mark.parametrize(
    ("reply", "replica_count", "expected_status"),
    [
        (ACCEPTED, 2, "OK"),
        (types.ElicitResult(action="decline"), 2, "DENIED"),
        (types.ElicitResult(action="cancel"), 1, "APPROVAL_REQUIRED"),
        (types.ErrorData(code=types.INTERNAL_ERROR, message="no terminal"), 1, "APPROVAL_REQUIRED"),
    ],
)
async def test_answer_to_a_confirmation_decides_the_call(
    sandbox, provider, reply, replica_count, expected_status
):
    prompts = []

    async def answer_request(context, params):
        prompts.append(params.message)
        return reply

    fields = await call_with_confirmation(sandbox.urls[:replica_count], provider, answer_request)
    assert (fields["status"], len(prompts)) == (expected_status, 1) and "send_payment" in prompts[0]
    assert len(await list_started_people(sandbox)) == (expected_status == "OK")
    await verify_chain(sandbox)


async def test_another_person_cannot_answer_a_confirmation(sandbox, provider, send_message):
    async def answer_request(context, params):
        reply = ACCEPTED.model_dump(exclude_none=True)
        assert (await send_message(1, "bob", id=context.request_id, result=reply)).status_code == 202
        return types.ElicitResult(action="cancel")

    fields = await call_with_confirmation(sandbox.urls[:1], provider, answer_request)
    assert fields["status"] == "APPROVAL_REQUIRED" and not await list_started_people(sandbox)


async def test_request_that_is_sent_again_to_another_replica_runs_once(sandbox, send_message):
    for replica, request_id, expected_count in (0, 1, 1), (1, 1, 1), (1, 2, 2):
        response = await send_message(replica, id=request_id, method="tools/call", params=PAYMENT)
        assert not response.json()["result"].get("isError")
        assert len(await list_started_people(sandbox)) == expected_count


async def test_person_with_another_session_id_shares_nothing_with_its_owner(sandbox, send_message):
    await send_message(id=1, method="tools/call", params=PAYMENT)
    await send_message(0, "bob", method="notifications/cancelled", params={"requestId": 1})
    await send_message(0, "bob", id=1, method="tools/call", params=PAYMENT)
    await send_message(id=2, method="tools/call", params=PAYMENT)
    ann, bob, *later_people = await list_started_people(sandbox)
    assert ann != bob and later_people == [ann]


@pytest.mark.parametrize("is_in_flight", [False, True])
async def test_call_after_a_cancelled_one_gets_its_result(sandbox, send_message, monkeypatch, is_in_flight):
    async def cancel_request():
        await send_message(method="notifications/cancelled", params={"requestId": 1})

    async def call_after_cancellation(*arguments, **options):
        monkeypatch.undo()
        await cancel_request()
        return await Gateway.call(*arguments, **options)

    if is_in_flight:
        monkeypatch.setattr(Gateway, "call", call_after_cancellation)
    await send_message(id=1, method="tools/call", params=PAYMENT)
    if not is_in_flight:
        await cancel_request()
    await sandbox.wait_until_idle()
    await send_message(1, id=2, method="tools/call", params=PAYMENT)
    assert len(await list_started_people(sandbox)) == 1


async def test_malformed_messages_get_an_answer(send_message):
    unknown_call = f"confirm/{ids.generate_id(1)}/{'0' * 64}"
    responses = await asyncio.gather(
        send_message(id=1, method="ping", headers={"mcp-session-id": "x"}),
        send_message(id=unknown_call, result={}, headers={"Origin": "https://other.example"}),
        send_message(id=1, method="tools/call", params=PAYMENT, headers={"Origin": "https://other.example"}),
        send_message(id=[1], method="tools/call", params=PAYMENT),
        send_message(method="notifications/cancelled", params=[]),
        send_message(id=unknown_call, result=ACCEPTED.model_dump(exclude_none=True)),
        send_message(id=f"confirm/{'-' * 36}/{'0' * 64}", result={"action": "decline"}),
    )
    assert [response.status_code for response in responses] == [404, 403, 403, 400, 202, 202, 202]
    for params in {"name": "missing"}, {"name": 1}:
        response = await send_message(id=2, method="tools/call", params=params)
        assert response.json()["error"]["code"] == types.INVALID_PARAMS
