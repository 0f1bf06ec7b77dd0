import asyncio
import sys
from types import SimpleNamespace

import httpx
import orjson
import pytest

from gateline.auditor import verify_export
from gateline.client.credentials import get_credential_path
from gateline.core.limits import MAX_PROPOSAL_BYTES
from gateline.integrations.console.sessions import SESSION_HEADER
from gateline.testing import Sandbox
from tests.deployment import wait_until
from tests.integrations.http.support import (
    PAYMENT_POLICY,
    build_auth_headers,
    create_payment_tools,
    serve_http_api,
)
from tests.wire.bank import execution_counts, generate_unique_name

pytest_plugins = ["tests.wire.bank"]

JSON_HEADERS = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
async def api():
    paid = []
    async with (
        Sandbox(create_payment_tools(paid), PAYMENT_POLICY) as sandbox,
        serve_http_api(sandbox, {"region": "eu"}) as url,
        httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as http,
    ):
        grant, harness = await sandbox.grant(), build_auth_headers(sandbox.load_credential("harness"))

        async def send_payment(key, amount=5, payee="Ada", **extra_fields):
            body = {"grant": grant, "tool": "send_payment", "arguments": {"payee": payee, "amount": amount}}
            headers = harness | {"Idempotency-Key": key}
            return (await http.post("/v1/calls", json=body | extra_fields, headers=headers)).json()

        async def post_raw_arguments(arguments):
            body = f'{{"grant": "{grant}", "tool": "look_up", "arguments": {arguments}}}'
            return await http.post("/v1/calls", content=body, headers=harness | JSON_HEADERS)

        alice, auditor = (
            build_auth_headers(sandbox.load_credential("approver", name="alice")),
            build_auth_headers(sandbox.load_credential("auditor")),
        )
        yield SimpleNamespace(
            sandbox=sandbox,
            url=url,
            http=http,
            payments=paid,
            grant=grant,
            harness=harness,
            alice=alice,
            auditor=auditor,
            send_payment=send_payment,
            post_raw_arguments=post_raw_arguments,
        )


async def test_a_retry_under_one_key_runs_once_quoted_or_not(api):
    first, retry, other = (
        await api.send_payment("k1", payee="Once"),
        await api.send_payment('"k1"', payee="Once"),
        await api.send_payment("k1"),
    )
    assert (first["status"], first["replayed"], retry["replayed"]) == ("OK", False, True)
    assert retry["output"] == first["output"]
    assert "<untrusted" in first["for_model"]
    assert other["code"] == "idempotency_conflict"
    assert [payee for payee, _, _ in api.payments].count("Once") == 1


async def test_an_idempotency_key_may_have_1024_characters(api):
    assert (await api.send_payment("k" * 1024))["status"] == "OK"
    for length in (1025, 10_000):
        assert "1 to 1024 characters" in str(await api.send_payment("k" * length))


async def test_the_callers_context_reaches_the_policy_and_the_servers_overrides_it(api):
    denied = await api.send_payment("k2", context={"desk": "closed", "region": "us"})
    assert (denied["code"], denied["detail"]) == ("policy_denied", "the desk is closed")
    history = (await api.http.get(f"/v1/audit/calls/{denied['id']}", headers=api.auditor)).json()
    assert history["events"][0]["content"]["request"]["context"]["region"] == "eu"


async def test_every_digit_reaches_the_tool(api):
    numbers = "[18446744073709551615,-9007199254740993,0.1,1.0]"
    assert f'"output":{numbers}' in (await api.post_raw_arguments(f'{{"query": {numbers}}}')).text
    assert (await api.post_raw_arguments('{"query": 18446744073709551616}')).json()["code"] == "too_large"


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("0.12345678901234567890123", "lose digits"),
        ("1e999", "lose digits"),
        ("NaN", "not a number"),
        ('1, "query": 2', "same key twice"),
    ],
)
async def test_a_body_that_parsing_would_change_is_refused(api, query, cause):
    response = await api.post_raw_arguments(f'{{"query": {query}}}')
    assert (response.status_code, cause in response.json()["error"]) == (422, True)


@pytest.mark.parametrize(
    ("query", "cause"),
    [("[" * 100_000, "100,002 levels deep"), ("9" * 5000, "5,000 digits"), (" " * 5 * 2**20, "is 5,24")],
    ids=["depth", "digits", "bytes"],
)
async def test_an_oversized_body_is_refused_with_its_size_and_the_limit(api, query, cause):
    response = await api.post_raw_arguments(f'{{"query": {query}}}')
    assert response.status_code == 413
    assert all(part in response.json()["error"] for part in ("too_large: ", cause, "the limit is"))


async def test_a_body_over_the_limit_is_refused_with_or_without_content_length(api):
    async def generate_chunks():
        for _ in range(MAX_PROPOSAL_BYTES // 2**16 + 1):
            yield b" " * 2**16

    for content in (b" " * (MAX_PROPOSAL_BYTES + 1), generate_chunks()):
        assert (
            await api.http.post("/v1/calls", content=content, headers=api.harness | JSON_HEADERS)
        ).status_code == 413


async def test_an_error_never_repeats_the_grant(api):
    response = await api.http.post("/v1/calls", json={"grant": api.grant}, headers=api.harness)
    assert (response.status_code, response.json()["error"]) == (422, "tool: Field required")


async def test_every_route_but_health_needs_a_tenants_credential_of_the_right_role(api):
    roles = {"calls": [api.harness], "approvals": [api.alice], "audit": [api.auditor]}
    operator, stage = (
        api.sandbox.load_credential("operator"),
        api.sandbox.load_credential("stage", name="grant"),
    )
    paths = (await api.http.get("/openapi.json")).json()["paths"]
    assert (await api.http.get("/health")).json() == {"status": "ok"}
    for path, method, operation in [
        (p, *entry) for p in paths if p != "/health" for entry in paths[p].items()
    ]:
        for headers in (
            {},
            {"Authorization": "Bearer wrong"},
            build_auth_headers(operator),
            build_auth_headers(stage),
        ):
            assert (await api.http.request(method, path, headers=headers)).status_code == 401, path
        if allowed := roles.get(operation["tags"][0]):
            for headers in [entry for entry in (api.harness, api.alice, api.auditor) if entry not in allowed]:
                assert (await api.http.request(method, path, headers=headers)).status_code == 403, path


async def test_a_verdict_needs_the_shown_digest_and_is_signed_by_the_caller(api):
    parked = await api.send_payment("k3", 900)
    path = f"/v1/approvals/{parked['approval_id']}"
    shown = (await api.http.get(path, headers=api.alice)).json()
    assert shown in (await api.http.get("/v1/approvals", headers=api.alice)).json()["requests"]

    async def post_verdict(digest):
        body = {"decision": "approve", "digest": digest}
        return (await api.http.post(f"{path}/verdict", json=body, headers=api.alice)).status_code

    assert [
        await post_verdict("0" * 64),
        await post_verdict(shown["digest"]),
        await post_verdict(shown["digest"]),
    ] == [
        409,
        200,
        409,
    ]
    assert (await api.http.get(f"/v1/calls/{parked['id']}?wait=30", headers=api.harness)).json()[
        "status"
    ] == "OK"
    assert [
        e["approver"] for e in await api.sandbox.read_journal(parked["id"]) if e["type"] == "verdict"
    ] == ["alice"]


async def test_a_parked_call_can_be_withdrawn_and_the_tools_listed(api):
    parked = await api.send_payment("k4", 901)
    withdrawn = await api.http.post(f"/v1/calls/{parked['id']}/withdraw", headers=api.harness)
    assert withdrawn.json()["code"] == "withdrawn"
    offers = await api.http.post("/v1/tools", json={"grant": api.grant}, headers=api.harness)
    assert {offer["name"] for offer in offers.json()} == {"send_payment", "look_up"}


async def test_another_tenant_finds_nothing_not_even_in_the_metrics(api):
    parked, sandbox = await api.send_payment("k5", 902), api.sandbox
    harness, auditor = (
        build_auth_headers(sandbox.load_credential(role, "globex")) for role in ("harness", "auditor")
    )
    gina = build_auth_headers(sandbox.load_credential("approver", "globex", "gina"))
    assert 'route="propose"' in (await api.http.get("/metrics", headers=api.harness)).text
    assert 'route="propose"' not in (await api.http.get("/metrics", headers=gina)).text
    assert (await api.http.get(f"/v1/calls/{parked['id']}", headers=harness)).json()["status"] == "PENDING"
    assert (await api.http.get(f"/v1/approvals/{parked['id']}", headers=gina)).status_code == 404
    assert (await api.http.get(f"/v1/audit/calls/{parked['id']}", headers=auditor)).status_code == 404


async def test_a_new_credential_works_and_a_retired_one_stops_even_if_its_file_stays(api):
    carol = await api.sandbox.operator.add_approver("acme", "carol")

    async def has_status(status):
        return (await api.http.get("/v1/approvals", headers=build_auth_headers(carol))).status_code == status

    await wait_until(lambda: has_status(200))
    await api.sandbox.operator.retire_credential(carol.id)
    carol.save(get_credential_path(api.sandbox.data_directory, "approver", "acme", "carol"))
    await wait_until(lambda: has_status(401))


async def test_the_chain_can_be_searched_verified_and_exported(api, tmp_path):
    denied = await api.send_payment("k6", context={"desk": "closed"})
    await api.sandbox.chain()
    response = await api.http.get("/v1/audit/records?outcome=policy_denied&limit=1", headers=api.auditor)
    assert [record["call"] for record in response.json()["records"]] == [denied["id"]]
    assert (await api.http.post("/v1/audit/verify", headers=api.auditor)).status_code == 202

    async def get_report():
        return (await api.http.get("/v1/audit/chain", headers=api.auditor)).json()["verification"]["report"]

    assert (await wait_until(get_report))["ok"]
    (tmp_path / "chain.jsonl").write_bytes(
        (await api.http.get("/v1/audit/export", headers=api.auditor)).content
    )
    assert verify_export(tmp_path / "chain.jsonl").head.seq == len(await api.sandbox.chain())


@pytest.mark.parametrize(
    ("role", "tags"), [("harness", "calls"), ("alice", "approvals|monitoring"), ("auditor", "audit")]
)
async def test_schemathesis_finds_no_fault(api, tmp_path, role, tags):
    # The schema cannot constrain a string to a time or an outcome, so some conforming requests get a 422.
    options = "--checks all --exclude-checks positive_data_acceptance --max-examples 10 --seed 1 --no-color"
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "schemathesis.cli", "run", f"{api.url}/openapi.json", *options.split()),
        *("--phases", "coverage,fuzzing", "--include-tag-regex", tags),
        *("--header", f"Authorization: {vars(api)[role]['Authorization']}"),
        cwd=tmp_path,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    output = (await process.communicate())[0].decode()
    assert process.returncode == 0, output
    assert "generated" in output


async def test_serve_runs_as_a_command_on_kafka_and_prints_links_only_when_asked(bank, gateline):
    command = sys.executable, "-m", "gateline", "serve", "--port", "0", "--json"
    process = await asyncio.create_subprocess_exec(
        *command, env={"GATELINE_HOME": str(bank.data_directory)}, stdout=asyncio.subprocess.PIPE
    )
    try:
        ready = orjson.loads(await process.stdout.readline())
        assert (ready["url"].startswith("http://127.0.0.1:"), ready["links"]) == (True, {})
        link = (await gateline("console", "--tenant", "acme", "--as", "bob", "--json")).json["link"]
        arguments = {"invoice": (invoice := generate_unique_name()), "amount": 1}
        body = {"grant": await bank.grant(), "tool": "pay", "arguments": arguments}
        async with httpx.AsyncClient(base_url=ready["url"], timeout=90, trust_env=False) as http:
            call_response = await http.post(
                "/v1/calls", json=body, headers=build_auth_headers(bank.load_credential("harness"))
            )
            session = await http.post("/console/api/session", json={"token": link.partition("#sign-in=")[2]})
            user = await http.get("/console/api/session", headers={SESSION_HEADER: session.json()["session"]})
        assert (call_response.json()["status"], user.json()["name"]) == ("OK", "bob")
    finally:
        process.terminate()
        assert await process.wait() == 0
    assert execution_counts[invoice] == 1
