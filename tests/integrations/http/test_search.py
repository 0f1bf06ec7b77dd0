"""Text search, exact figures, alerts and stage health, through the HTTP API."""

import codecs
import csv
import io
import json
from contextlib import aclosing, asynccontextmanager
from datetime import UTC, datetime
from decimal import Decimal
from types import SimpleNamespace

import httpx
import orjson
import pytest

from gateline import Auditor
from gateline.auditor import Selection
from gateline.auditor.call_index import queries
from gateline.stream.log import Partition
from gateline.testing import Sandbox
from tests.deployment import wait_until
from tests.integrations.console.support import publish_view
from tests.integrations.http.support import (
    PAYMENT_POLICY,
    build_auth_headers,
    create_payment_tools,
    serve_http_api,
)


@asynccontextmanager
async def open_api(sandbox, index_directory=None):
    async with (
        serve_http_api(sandbox, index_directory=index_directory) as url,
        httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as client,
    ):

        async def get_response(path, role="auditor", /, **parameters):
            credential = sandbox.load_credential(role, name="alice" if role == "approver" else None)
            return await client.get(f"/v1/{path}", params=parameters, headers=build_auth_headers(credential))

        async def get_json(*arguments, **parameters):
            while True:
                body = (await get_response(*arguments, **parameters)).raise_for_status().json()
                if body.get("index", {"is_current": True})["is_current"]:
                    return body

        async def find_calls(*role, **parameters):
            return [row["call"] for row in (await get_json("audit/calls", *role, **parameters))["calls"]]

        yield SimpleNamespace(get_response=get_response, get_json=get_json, find_calls=find_calls)


async def send_payment(sandbox, payee, amount, **options):
    arguments = {"payee": payee, "amount": amount}
    return await sandbox.call("send_payment", arguments, idempotency_key=f"k{amount}", **options)


@pytest.fixture(scope="module")
async def api():
    tools = create_payment_tools([])
    tools.hooks.register_pre_hook(lambda _, arguments: arguments.get("payee") != "vetoed")
    async with Sandbox(tools, PAYMENT_POLICY, now=datetime(2027, 3, 1, 22, tzinfo=UTC)) as sandbox:
        calls = {"yesterday": await sandbox.call("look_up", {"query": "王伟"})}
        await sandbox.advance("90m")
        spender = await sandbox.grant(agent="spender", on_behalf_of="Carol")
        calls["approved"] = await send_payment(sandbox, "Müller ORD-7", 9000, grant=spender)
        calls["parked"] = await send_payment(sandbox, "Straße", 600, context={"ticket": "T-42"})
        calls["paid"] = await send_payment(sandbox, "Müller", 0.1)
        calls["replayed"] = await send_payment(sandbox, "Müller", 0.1)
        await send_payment(sandbox, "Ada", 0.2)
        calls["vetoed"] = await send_payment(sandbox, "vetoed", 1)
        calls["resolved"] = await send_payment(sandbox, "flaky", 2)
        await send_payment(sandbox, "flaky", 3)
        await send_payment(sandbox, "Ada", 4, context={"desk": "closed"})
        await send_payment(sandbox, "Ada", 5, grant=await sandbox.grant(budget={"usd": 1}))
        for _ in range(25):
            await sandbox.call("look_up", grant="invalid")
        await (await sandbox.approver()).approve(calls["approved"].id, "checked by phone")
        await (await sandbox.approver("bob")).resolve(calls["resolved"].id, done=True)
        await sandbox.advance(2)
        await sandbox.chain()
        async with open_api(sandbox) as opened:
            opened.sandbox, opened.ids = sandbox, {name: result.id for name, result in calls.items()}
            yield opened


def iterate_figures(value):
    if isinstance(value, dict) and "filter" in value:
        yield value
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from iterate_figures(member)


@pytest.mark.parametrize("path", ["figures", "figures/agents", "figures/tools"])
async def test_each_figure_lists_exactly_the_calls_that_it_counts(api, path):
    figures = list(iterate_figures(await api.get_json(path)))
    assert figures
    for figure in figures:
        rows = (await api.get_json("audit/calls", **figure["filter"]))["calls"]
        meter = figure["filter"].get("meter")
        total = sum(Decimal(row["spend"][meter]) if meter else row["count"] for row in rows)
        assert total == Decimal(figure["value"]), figure


async def test_each_call_counts_once_in_its_current_state_and_the_gates_add_up(api):
    overview = await api.get_json("figures")
    assert {state: figure["value"] for state, figure in overview["totals"]["states"].items()} == {
        "parked": 1, "running": 0, "succeeded": 4, "failed": 0, "unknown": 1, "refused": 28, "replayed": 1
    }  # fmt: skip
    assert overview["totals"]["spend"]["usd"]["value"] == "9002.3"
    entered_count = overview["totals"]["calls"]["value"]
    for gate in overview["gates"]:
        assert (
            sum(gate[name]["value"] for name in ("passed", "refused", "replayed", "parked")) == entered_count
        )
        entered_count = gate["passed"]["value"]
    assert entered_count == 5


async def test_the_figures_the_metrics_and_the_export_name_the_same_gates(api):
    expected = {
        ("grant", "grant_invalid"),
        ("budget", "budget_exceeded"),
        ("policy", "policy_denied"),
        ("executor", "hook_veto"),
    }
    assert {(row["gate"], row["code"]) for row in (await api.get_json("figures"))["refusals"]} == expected
    rows = csv.DictReader((await api.get_response("audit/export", format="csv")).iter_lines())
    assert {(row["gate"], row["code"]) for row in rows if row["gate"]} == expected
    await publish_view(api.sandbox, {})
    metrics = (await api.get_response("../metrics")).text
    assert all(f'code="{code}",gate="{gate}"' in metrics for gate, code in expected)


async def test_rankings_are_sorted_and_paged(api):
    async def rank_agents(**parameters):
        return [row["name"] for row in (await api.get_json("figures/agents", **parameters))["rows"]]

    assert await rank_agents() == await rank_agents(sort="refusals") == [None, "bot", "spender"]
    assert await rank_agents(sort="spend:usd", limit=1) == ["spender"]
    assert await rank_agents(sort="spend:usd", offset=1) == ["bot", None]


@pytest.mark.parametrize(
    ("period", "call_count"),
    [({"since": "today"}, 36), ({"since": "today", "tz": "Europe/Berlin"}, 35), ({"since": "1ms"}, 0)],
)
async def test_figures_cover_the_period_in_the_zone_of_the_reader(api, period, call_count):
    assert (await api.get_json("figures", **period))["totals"]["calls"]["value"] == call_count


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        ("figures", "tz", "Mars/Base"),
        ("figures", "until", "1h"),
        ("figures/tools", "sort", "spend"),
        ("audit/calls", "passed", "nowhere"),
        ("audit/records", "state", "asleep"),
    ],
)
async def test_an_invalid_parameter_is_named_in_the_error(api, path, name, value):
    response = await api.get_response(path, **{name: value})
    assert response.status_code == 422 and name in response.json()["error"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("MU\u0308LLER", ["replayed", "paid", "approved"]),
        ("ord-7", ["approved"]),
        ("STRASSE", ["parked"]),
        ("t-42", ["parked"]),
        ("carol", ["approved"]),
        ("by phone", ["approved"]),
        ("bank closed", None),
        ("伟", ["yesterday"]),
        ("王伟", ["yesterday"]),
        ('" OR "ada', []),
        ("%\0*", []),
    ],
)
async def test_text_finds_calls_by_any_value_ignoring_case(api, text, expected):
    found = await api.find_calls(q=text)
    assert len(found) == 2 if expected is None else found == [api.ids[name] for name in expected]


async def test_a_short_id_finds_its_call(api):
    assert await api.find_calls(q=api.ids["vetoed"][-8:].upper()) == [api.ids["vetoed"]]


async def test_an_approver_finds_only_calls_that_were_put_to_approvers_and_never_by_their_output(api):
    assert await api.find_calls("approver", q="müller") == [api.ids["approved"]]
    assert api.ids["approved"] in await api.find_calls(q="receipt")
    assert await api.find_calls("approver", q="receipt") == []
    assert await api.find_calls("approver", approver="Alice") == [api.ids["approved"]]


@pytest.mark.parametrize(
    ("filters", "total"),
    [({"q": "strasse"}, 1), ({"q": "T-42", "since": "1h"}, 1), ({"q": "müller"}, 0), ({"person": "x"}, 0)],
)
async def test_open_requests_are_filtered(api, filters, total):
    assert (await api.get_json("approvals", "approver", **filters))["total"] == total


@pytest.mark.parametrize(
    "filters",
    [
        {"q": "müller"},
        {"q": "e"},
        {"q": "send_pay", "type": "finished"},
        {"person": "carol"},
        {"approver": "bob"},
        {"gate": "executor"},
        {"outcome": "DENIED", "agent": "(unverified)"},
        {"state": "unknown"},
        {"since": "2027-03-01", "until": "2027-03-01", "tz": "Europe/Berlin"},
    ],
)
async def test_the_pages_of_a_search_equal_the_export_with_its_filters(api, filters, monkeypatch):
    exported = [
        orjson.loads(line) for line in (await api.get_response("audit/export", **filters)).iter_lines()
    ]
    monkeypatch.setattr(queries, "_FIRST_MATCH_COUNT", 1)
    monkeypatch.setattr(queries, "_MAX_FILTERED_COUNT", 8)
    records, before = [], 0
    while before is not None:
        page = await api.get_json("audit/records", **filters, limit=3, before=before)
        records, before = records + page["records"], page["next"]
    for record in records:
        if "pseudonym" in record:  # An export has each record as it is stored.
            assert record["on_behalf_of"] == "Carol"
            record["on_behalf_of"] = record.pop("pseudonym")
    assert exported and records[::-1] == exported


async def test_a_csv_row_has_readable_names_and_the_arguments_of_its_call(api):
    response = await api.get_response("audit/export", format="csv", payloads=True, type="finished", q="ord-7")
    assert response.content.startswith(codecs.BOM_UTF8)
    (row,) = csv.DictReader(io.StringIO(response.content.decode("utf-8-sig")))
    assert "Müller" in row["arguments"] and json.loads(row["arguments"])["amount"] == 9000


async def test_alerts_are_paged_and_link_to_their_calls(api):
    await publish_view(api.sandbox, {})
    page = await api.get_json("alerts", "approver", state="firing", limit=1)
    assert (page["total"], page["firing"], page["alerts"][0]["kind"]) == (1, 1, "refusal_burst")
    filters = httpx.QueryParams(page["alerts"][0]["link"].removeprefix("#calls?"))
    assert sum(row["count"] for row in (await api.get_json("audit/calls", **filters))["calls"]) == 25
    assert (await api.get_json("alerts", offset=1))["alerts"] == []


@pytest.mark.parametrize(
    ("age_ms", "view_age_ms", "expected"),
    [(0, 0, ["stopped", "running"]), (0, 60_000, ["stopped", "slow"]), (60_000, 0, ["unknown", "stopped"])],
)
async def test_stale_health_is_not_reported_as_current(api, age_ms, view_age_ms, expected):
    time, idle = api.sandbox.log.get_time_ms() - age_ms, {"lag": 0, "lag_seconds": 0}
    stages = [
        {"name": "policy", "state": "stopped", "members": 0} | idle,
        {"name": "views", "state": "running", "members": 1} | idle,
    ]
    record = orjson.dumps({"v": 1, "time": time, "stages": stages, "counted_until": time - view_age_ms})
    async with aclosing(await api.sandbox.log.open_writer()) as writer:
        await writer.write_records({Partition("health"): [(b"stages", record, ())]})
    status = await api.get_json("stages", "approver")
    assert [stage["state"] for stage in status["stages"]] == expected
    assert (status["is_stale"], status["is_view_stale"]) == (bool(age_ms), bool(age_ms or view_age_ms))


def read_index_bytes(directory):
    return b"".join(file.read_bytes() for file in directory.rglob("*") if file.is_file())


async def test_an_erasure_reaches_the_bytes_of_the_index_even_if_the_server_was_stopped(tmp_path):
    async with Sandbox(create_payment_tools([]), PAYMENT_POLICY) as sandbox:
        erased, kept = [await sandbox.call("look_up", {"query": name}) for name in ("жзюязж", "grace")]
        await sandbox.chain()
        async with open_api(sandbox, tmp_path) as api:
            assert await api.find_calls(q="ЖЗЮ") == [erased.id]
        assert "жзюязж".encode() in read_index_bytes(tmp_path)
        await (await sandbox.get_client(Auditor, "auditor")).erase(sandbox.operator, calls=erased.id)
        async with open_api(sandbox, tmp_path) as api:
            # The index stores trigrams without the prefix that they share with the previous one.
            fragments = [text.encode() for text in ("зю", "юя", "яз", "зж")]
            await wait_until(lambda: not any(part in read_index_bytes(tmp_path) for part in fragments))
            assert await api.find_calls(q="жзю") == []
            assert await api.find_calls(q="grace") == [kept.id]
            assert (await api.get_json("audit/records", q=erased.id))["erased"] == [erased.id]
            rows = csv.DictReader((await api.get_response("audit/export", format="csv")).iter_lines())
            assert {row["call"] for row in rows if row["erased"]} == {erased.id}


async def test_an_index_of_another_chain_or_a_damaged_file_is_rebuilt(tmp_path):
    for name in ("first", "second", "third"):
        async with Sandbox(create_payment_tools([]), PAYMENT_POLICY) as sandbox:
            result = await sandbox.call("look_up", {"query": f"{name} order"})
            await sandbox.chain()
            auditor = await sandbox.get_client(Auditor, "auditor")
            auditor.index_path = tmp_path / "acme.sqlite"
            if name == "third":
                auditor.index_path.write_bytes(b"not a database" * 100)
            calls = (await auditor.list_calls(Selection(text="order")))["calls"]
            assert [row["call"] for row in calls] == [result.id]
