import csv
import io
import json

import pytest

from gateline import ConfigError, NotFoundError
from gateline.auditor import Selection
from gateline.core import ids, times
from tests.auditor.bank import build_payment, connect_auditor, export_lines, parse_records

GATES = ["grant", "tenant", "capability", "schema", "budget", "idempotency", "policy", "approval", "executor"]


@pytest.mark.parametrize(
    ("name", "status", "results"),
    [
        ("paid", "OK", ["passed"] * 7 + ["skipped", "done"]),
        ("read", "OK", ["passed"] * 6 + ["skipped", "skipped", "done"]),
        ("retry", "OK", ["passed"] * 5 + ["replayed"]),
        ("denied", "DENIED", ["passed"] * 6 + ["refused"]),
        ("approved", "OK", ["passed"] * 8 + ["done"]),
        ("rejected", "DENIED", ["passed"] * 7 + ["refused"]),
        ("refused", "ERROR", ["passed"] * 7 + ["skipped", "not_done"]),
        ("unknown", "ERROR", ["passed"] * 7 + ["skipped", "not_done"]),
        ("unfunded", "DENIED", ["passed"] * 4 + ["refused"]),
        ("no tool", "DENIED", ["passed"] * 2 + ["refused"]),
        ("no grant", "DENIED", ["refused"]),
    ],
)
async def test_history_lists_the_result_of_each_gate(recorded_calls, name, status, results):
    history = json.loads(json.dumps(await recorded_calls.auditor.show(recorded_calls.calls[name])))
    assert history["status"] == status
    assert [step["gate"] for step in history["path"]] == GATES
    assert [step["result"] for step in history["path"]] == results + ["not reached"] * (9 - len(results))


async def test_history_includes_content_approvers_and_retries(recorded_calls):
    paid = await recorded_calls.auditor.show(recorded_calls.calls["paid"])
    assert paid["events"][0]["content"]["request"]["arguments"] == build_payment("A")
    assert paid["events"][1]["content"]["outcome"]["output"]["paid"] == "A"
    assert paid["retries"] == [recorded_calls.calls["retry"]]
    approved = await recorded_calls.auditor.show(recorded_calls.calls["approved"], content=False)
    assert "alice: approve; bob: approve" in approved["path"][7]["note"]
    assert "content" not in approved["events"][0]


async def test_another_tenants_call_is_not_found(sandbox):
    paid = await sandbox.call("pay", build_payment("A"))
    await sandbox.advance("1m")
    with pytest.raises(NotFoundError):
        await (await connect_auditor(sandbox, "globex")).show(paid.id)


async def test_history_is_complete_when_the_harness_clock_is_ahead(sandbox, monkeypatch):
    await sandbox.call("look_up")
    new_id = ids.generate_id
    with monkeypatch.context() as patch:
        patch.setattr(ids, "generate_id", lambda now: new_id(now + 30_000))
        parked = await sandbox.call("pay", build_payment("A", 500))
    await sandbox.advance("40s")
    await sandbox.reject(parked)
    history = await (await connect_auditor(sandbox)).show(parked.id)
    assert [event["type"] for event in history["events"]] == ["parked", "verdict", "refused"]
    assert history["events"][0]["content"]["request"]["arguments"] == build_payment("A", 500)


@pytest.mark.parametrize("limit", [1, 3, 1000])
async def test_search_pages_through_every_match_newest_first(recorded_calls, limit):
    records, cursor = [], None
    while True:
        page = await recorded_calls.auditor.search(Selection(tool="pay"), limit=limit, before=cursor)
        assert len(page["records"]) <= limit
        records += page["records"]
        if (cursor := page["next"]) is None:
            break
    assert records == [
        record for record in reversed(parse_records(recorded_calls.plain)) if record.get("tool") == "pay"
    ]


@pytest.mark.parametrize(
    ("selection", "names"),
    [
        (Selection(outcome="denied", tool="pay"), {"denied", "rejected", "unfunded"}),
        (Selection(outcome="policy_denied"), {"denied"}),
        (Selection(outcome="UNKNOWN"), {"unknown"}),
        (Selection(outcome="OK", agent="bot"), {"read", "paid", "retry", "approved", "again"}),
        (Selection(agent="nobody"), set()),
    ],
)
async def test_an_export_is_filtered_by_agent_tool_and_outcome(recorded_calls, selection, names):
    records = parse_records(await export_lines(recorded_calls.auditor, selection))
    assert {record["call"] for record in records} == {recorded_calls.calls[name] for name in names}


async def test_an_export_is_filtered_by_time(sandbox):
    calls = []
    for _ in range(3):
        calls.append((await sandbox.call("look_up")).id)
        await sandbox.advance("1h")
    window = Selection(since="150m", until=times.to_text(ids.get_timestamp(calls[2]) - 1000))
    lines = await export_lines(await connect_auditor(sandbox), window, payloads=True)
    assert {record["call"] for record in parse_records(lines)} == {calls[1]}
    assert len(lines) == 4  # Two records, and a payload for each.


@pytest.mark.parametrize("selection", [Selection(outcome="denyed"), Selection(since="yesterday")])
async def test_a_mistyped_filter_is_an_error_and_not_an_empty_export(recorded_calls, selection):
    with pytest.raises(ConfigError):
        await export_lines(recorded_calls.auditor, selection)


@pytest.mark.parametrize("text", ["a;=1+1;", "a; @SUM(A1)", "\u00e9;-1"])
async def test_no_formula_follows_a_semicolon_in_a_spreadsheet(sandbox, text):
    await sandbox.call("look_up", {"query": text}, rationale=text)
    lines = await export_lines(
        await connect_auditor(sandbox), Selection(type="started"), format="csv", payloads=True
    )
    table = b"".join(lines).decode()
    assert not any(cell.strip().startswith(tuple("=+-@")) for cell in table.split(";"))
    (row,) = csv.DictReader(io.StringIO(table))
    assert json.loads(row["untrusted_rationale"]) == json.loads(row["arguments"])["query"] == text


async def test_csv_cells_are_not_parsed_as_formulas_or_numbers(sandbox):
    texts = [
        "=1+1",
        "+1",
        "-1",
        "@SUM(A1)",
        "\t=1",
        " =1",
        "\uff1d1",
        "a\r\n=1",
        "007",
        "1e5",
        'say "hi", then',
    ]
    for text in texts:
        await sandbox.call("look_up", rationale=text)
    lines = await export_lines(
        await connect_auditor(sandbox), Selection(type="started"), format="csv", payloads=True
    )
    cells = [
        row["untrusted_rationale"] for row in csv.DictReader(io.StringIO(b"".join(lines).decode("utf-8-sig")))
    ]
    assert cells == [*(json.dumps(text, ensure_ascii=False) for text in texts[:8]), "'007", "'1e5", texts[-1]]
