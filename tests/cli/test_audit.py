import csv
import io
import json
from datetime import date, timedelta

import pytest

from gateline.auditor.call_index.database import IndexDatabase
from gateline.auditor.call_index.location import locate_server_indexes
from gateline.client.credentials import find_home
from tests.wire.bank import RULES, generate_unique_name

pytest_plugins = ["tests.wire.bank"]

ESCAPE_SEQUENCE = "\x1b[2J\nrecord 1: forged"


@pytest.fixture(scope="module")
async def tenant(bank):
    """A dedicated tenant, so that its audit chain contains no other module's calls."""
    await bank.operator.create_tenant(name := generate_unique_name("audited"))
    return name


@pytest.fixture
def run_audit(gateline, tenant):
    return lambda *arguments, **options: gateline("audit", *arguments, "--tenant", tenant, **options)


@pytest.fixture
def make_payment(bank, tenant):
    async def call_pay(amount, memo="none", **options):
        gateway, grant = await bank.gateway(tenant), await bank.grant(tenant=tenant)
        arguments = {"invoice": generate_unique_name(), "amount": amount, "memo": memo}
        result = await gateway.call("pay", arguments, grant=grant, **options)
        await bank.chain(tenant)
        return result

    return call_pay


async def test_an_export_verifies_with_no_broker_and_an_anchor_shows_its_truncation(
    run_audit, gateline, make_payment, tmp_path, monkeypatch
):
    await make_payment(10)
    chain, head = tmp_path / "chain.jsonl", tmp_path / "head.json"
    head.write_text((await run_audit("anchor")).stdout)
    await run_audit("anchor", "--to", tmp_path / "anchors")
    report = (await run_audit("verify", "--anchor", tmp_path / "anchors", "--json")).json
    assert report["ok"] and "journal" in report["checked"] and report["not_ruled_out"] == []
    lines = (await run_audit("export")).stdout.splitlines(keepends=True)

    monkeypatch.setenv("GATELINE_HOME", str(tmp_path / "nothing"))
    chain.write_text("".join(lines))
    assert (await gateline("audit", "verify", "--file", chain, "--anchor", head)).stdout.startswith("ok")
    chain.write_text("".join(lines[:-1]))
    assert "not ruled out: records cut off" in (await gateline("audit", "verify", "--file", chain)).stdout
    failed = await gateline("audit", "verify", "--file", chain, "--anchor", head, fails=True)
    assert f"record {len(lines)}: cut off" in failed.stdout


async def test_show_and_filtered_csv_export_escape_model_text(run_audit, make_payment):
    denied = await make_payment(20_000, ESCAPE_SEQUENCE)
    call_history = (await run_audit("show", denied.id)).stdout
    assert "DENIED (policy_denied)" in call_history and "too large" in call_history
    assert "\x1b" not in call_history and "\nrecord 1:" not in call_history
    csv_export = await run_audit(
        "export", "--format", "csv", "--payloads", "--outcome", "DENIED", "--since", "1h"
    )
    (row,) = csv.DictReader(io.StringIO(csv_export.stdout))
    assert (row["call"], json.loads(row["arguments"])["memo"]) == (denied.id, ESCAPE_SEQUENCE)


async def test_a_candidate_policy_that_changes_decisions_fails_the_command(run_audit, make_payment, tmp_path):
    payment = await make_payment(77)
    (chain := tmp_path / "chain.jsonl").write_text((await run_audit("export", "--payloads")).stdout)
    assert "0 calls decided differently" in (await run_audit("replay")).stdout
    (rules := tmp_path / "p.rego").write_text(RULES.replace("if amount <= 100\n", "if amount <= 50\n"))
    changed = await run_audit("replay", "--file", chain, "--policy", rules, fails=True)
    assert "pay: ALLOW -> DENY: 1 call" in changed.stdout and payment.id in changed.stdout
    assert (
        await run_audit("replay", "--file", chain, "--policy", rules, "--fail-on", "looser", "--json")
    ).json["ok"]


async def test_erase_requires_an_operator_and_reports_what_is_pending(run_audit, bank, make_payment, tenant):
    payment = await make_payment(10, "Lovelace", context={"subject": "ada"})
    auditor_credential_file = bank.data_directory / "credentials" / "tenants" / tenant / "auditor.json"
    assert (
        "'operator' is needed"
        in (await run_audit("erase", payment.id, "--credential", auditor_credential_file, fails=True)).stderr
    )
    erased = (await run_audit("erase", "--subject", "ada")).stdout
    assert erased.startswith("erased 1 call;") and f"results.{tenant}" in erased
    assert "pending" in (await run_audit("erasures")).stdout
    (erasure,) = map(json.loads, (await run_audit("erasures", "--json")).stdout.splitlines())
    assert (erasure["call_count"], erasure["completed"]) == (1, None) and erasure["erasure"] in erased
    call_history = (await run_audit("show", payment.id)).stdout
    assert "request: [erased]" in call_history and "Lovelace" not in call_history


async def test_erase_takes_repeated_options_and_reports_content_that_was_already_erased(
    run_audit, make_payment
):
    payments = [await make_payment(10, context={"subject": name}) for name in ("grace", "alan")]
    erased = await run_audit("erase", "--subject", "grace", "--subject", "alan")
    assert erased.stdout.startswith("erased 2 calls;")
    repeated = await run_audit("erase", payments[0].id)
    assert repeated.stdout.startswith("selected 1 call, whose content was already erased")


async def test_an_erasure_without_matches_is_listed_as_such(run_audit):
    failed = await run_audit("erase", "--person", "nobody", "--wait", fails=True)
    assert "no content for person 'nobody'" in failed.stderr
    row = (await run_audit("erasures")).stdout.splitlines()[-1]
    assert row.endswith("nothing matched") and f"erasure {row.split()[0]}: pending" in failed.stderr


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--follow", "--follow requires --cursor FILE"),
        ("--cursor siem.cursor", "--cursor requires --follow"),
        ("--follow --cursor siem.cursor --format csv", "--follow cannot be combined with --format csv"),
    ],
)
async def test_invalid_feed_options_are_named(run_audit, options, expected):
    assert expected in (await run_audit("export", *options.split(), fails=True)).stderr


async def test_a_misspelled_tenant_is_reported_with_the_known_tenants(gateline):
    failed = await gateline("audit", "export", "--tenant", "acmee", fails=True)
    assert "credential for 'acmee'" in failed.stderr and "whose tenants are acme" in failed.stderr


@pytest.mark.parametrize(
    "command", ["audit erase", "call", "eval", "grant revoke", "init", "tenant credential"]
)
async def test_usage_has_one_pair_of_brackets_for_an_optional_argument(gateline, command):
    assert "[[" not in (await gateline(*command.split(), "--help")).stdout


async def test_one_date_for_both_bounds_exports_that_day_and_prints_the_range(run_audit, make_payment):
    call_id = (await make_payment(10)).id
    day = date.fromisoformat((await run_audit("show", call_id, "--json")).json["time"][:10])
    exported = await run_audit("export", "--since", day, "--until", day)
    assert call_id in exported.stdout
    next_day = day + timedelta(days=1)
    assert f"at or after {day} 00:00:00.000 UTC and before {next_day} 00:00:00.000 UTC" in exported.stderr
    assert call_id not in (await run_audit("export", "--until", f"{day}T00:00Z")).stdout
    assert call_id not in (await run_audit("export", "--until", day - timedelta(days=1))).stdout


async def test_a_text_search_updates_a_servers_index_and_creates_none(run_audit, make_payment, tenant):
    home, memo = find_home(), generate_unique_name("memo")
    path = locate_server_indexes(home / "search", home / "credentials") / f"{tenant}.sqlite"
    result = await make_payment(10, memo)
    expected = (await run_audit("export", "--text", memo)).stdout
    assert result.id in expected and not path.exists()
    IndexDatabase(path).connection.close()
    assert (await run_audit("export", "--text", memo)).stdout == expected
    assert memo.encode() in path.read_bytes()
    path.unlink()
