"""People are recorded by pseudonym, and shown by name until the name is erased."""

import csv
import hashlib
import hmac
import json

import pytest

from gateline.auditor import Selection
from gateline.core.operator_events import ErasedEvent
from gateline.core.pseudonyms import get_name_owner
from gateline.stream.log import Partition
from gateline.testing import Sandbox
from tests.auditor.bank import (
    RULES,
    Bank,
    build_payment,
    connect_auditor,
    export_lines,
    parse_records,
    relink_records,
    verify_lines,
)

NAME = "Zelda.Quill"
SETTINGS = {
    "tenants": {
        "acme": {
            "approvers": ["alice", "bob"],
            "caps": {"usd": {"max": "1000", "per": "1h", "by": "on_behalf_of"}},
        },
        "globex": {"approvers": ["gina"]},
    },
    "profiles": {"payer": {"capabilities": ["bank:pay"], "ceiling": "WRITE", "budget": {"usd": 1000}}},
}


@pytest.fixture
async def sandbox():
    async with Sandbox(Bank().registry, RULES, settings=SETTINGS) as sandbox:
        yield sandbox


async def pay(sandbox, invoice, amount=10, person=NAME):
    return await sandbox.call(
        "pay", build_payment(invoice, amount), grant=await sandbox.grant(on_behalf_of=person)
    )


async def pay_with_approvals(sandbox, invoice, amount=500, person=NAME):
    parked = await pay(sandbox, invoice, amount, person)
    for approver in "alice", "bob":
        await sandbox.approve(parked, approver)
    return await sandbox.wait(parked)


async def get_pseudonym(sandbox, name=NAME, tenant="acme"):
    return (await sandbox.operator.read_control()).get_pseudonym(tenant, name)


async def remove_key(sandbox):
    """Until the next `apply`, the tenant is recorded as by 0.1.0."""
    await sandbox.operator.commit_change(lambda change: change.put_entry("pseudonym_keys", "acme", None))


async def list_names(auditor, **criteria):
    """What each interface shows for the people of the matching `started` records."""
    selection = Selection(type="started", **criteria)
    rows = csv.DictReader(
        b"".join(await export_lines(auditor, selection, format="csv")).decode().splitlines()
    )
    results = [
        rows,
        (await auditor.search(selection))["records"],
        (await auditor.search_index(selection))["records"],
        (await auditor.list_calls(selection))["calls"],
    ]
    first, *others = [sorted(item["on_behalf_of"] for item in items) for items in results]
    assert others == [first] * 3
    return first


async def test_the_pseudonym_is_the_hmac_of_the_case_folded_name_under_a_permanent_key(sandbox):
    key = bytes.fromhex((await sandbox.operator.read_control()).pseudonym_keys["acme"])
    await sandbox.apply_config()
    digest = hmac.new(key, b"zelda.quill", hashlib.sha256).hexdigest()
    assert (
        await get_pseudonym(sandbox)
        == f"person~{digest[:32]}"
        != await get_pseudonym(sandbox, tenant="globex")
    )


async def test_no_permanent_topic_has_the_name(sandbox):
    issuer = await sandbox.issuer("payer")
    grant = await issuer.delegate_grant(await issuer.issue_grant("planner", on_behalf_of=NAME), "payer")
    assert (await sandbox.call("pay", build_payment("A"), grant=grant)).ok
    assert (await pay_with_approvals(sandbox, "B")).ok
    await sandbox.operator.revoke_person(NAME, tenant="acme")
    for invoice in "CDE":
        assert (await sandbox.call("pay", build_payment(invoice), grant=grant)).code == "grant_revoked"
    await sandbox.operator.reinstate_person(NAME, tenant="acme")
    await sandbox.advance("2s")
    assert (await (await connect_auditor(sandbox)).verify()).ok
    topics = "journal", "audit.acme", "control", "control.desk", "state.budget", "reservations", "revocations"
    for topic in topics:
        for record in await sandbox.read_records(topic):
            assert b"zelda" not in ((record.key or b"") + (record.value or b"")).lower(), topic


async def test_readers_see_and_search_names(sandbox):
    paid = await pay(sandbox, "A")
    await pay(sandbox, "B", person="yusuf")
    await sandbox.operator.revoke_person("yusuf", tenant="acme")
    auditor, pseudonym = await connect_auditor(sandbox), await get_pseudonym(sandbox)
    assert (await auditor.show(paid.id))["on_behalf_of"] == NAME
    assert await list_names(auditor) == [NAME, "yusuf"]
    for criteria in {"person": NAME.upper()}, {"person": pseudonym}, {"text": "zelda.q"}:
        assert await list_names(auditor, **criteria) == [NAME]
    assert await auditor.find_names([pseudonym]) == {pseudonym: NAME}
    assert [change async for change in auditor.read_changes()][-1]["on_behalf_of"] == "yusuf"
    assert NAME.encode() in b"".join(await export_lines(auditor, Selection(type="finished"), payloads=True))
    for person in None, NAME.lower(), pseudonym:
        grants = await sandbox.operator.list_grants("acme", on_behalf_of=person)
        assert [grant.on_behalf_of for grant in grants] == [NAME]


@pytest.mark.parametrize("is_recorded", [True, False])
async def test_a_name_may_be_missing_only_if_its_erasure_is_recorded(sandbox, tmp_path, is_recorded):
    await pay(sandbox, "A")
    (issued,) = [record for record in await sandbox.chain() if "name_payload" in record]

    def erase_name(change):
        change.append_record(Partition("payloads.acme"), issued["name_payload"].encode(), None)
        names = [get_name_owner(issued)] if is_recorded else []
        change.journal_event(["acme"], ErasedEvent(erasure=issued["grant"], by="call", calls=[], names=names))

    await sandbox.operator.commit_change(erase_name)
    report = verify_lines(await export_lines(await connect_auditor(sandbox), payloads=True), tmp_path)
    assert [finding.fault for finding in report.findings] == ([] if is_recorded else ["payload missing"])


async def test_spending_and_grants_from_before_the_key_carry_over(sandbox):
    await remove_key(sandbox)
    grant = await sandbox.grant(on_behalf_of=NAME)
    assert (await sandbox.call("pay", build_payment("A", 100), grant=grant)).ok
    assert (await pay_with_approvals(sandbox, "B", 600, NAME.upper())).ok
    unknown = await sandbox.call("pay", build_payment("C", 100, "fail"), grant=grant)
    parked = await sandbox.call("pay", build_payment("D", 200), grant=grant)
    await sandbox.apply_config()
    for approver in "alice", "bob":
        await sandbox.approve(parked, approver)
    assert (await sandbox.wait(parked)).ok
    assert (await pay(sandbox, "E", 1)).code == "budget_exceeded"
    await (await sandbox.approver()).resolve(unknown.id, done=False)
    await sandbox.wait_until_idle()
    assert (await pay(sandbox, "F", 100)).ok
    assert (await pay(sandbox, "G", 1)).code == "budget_exceeded"
    assert (await pay(sandbox, "A", 100)).replayed
    auditor = await connect_auditor(sandbox)
    assert not (await auditor.verify()).findings
    assert len(await list_names(auditor, person=NAME)) == 5
    state = {record.key: record.value for record in await sandbox.read_records("state.budget")}
    assert not [key for key, value in state.items() if value and b"zelda" in (key + value).lower()]
    await sandbox.operator.revoke_person(NAME, tenant="acme")
    assert (await sandbox.call("look_up", grant=grant)).code == "grant_revoked"


async def test_a_call_that_was_reserved_before_the_key_is_recorded_without_the_name(sandbox):
    await remove_key(sandbox)
    await sandbox.stop_replicas()
    await sandbox.start_replica("gates")
    grant = await sandbox.grant(on_behalf_of=NAME)
    pending = await sandbox.call("pay", build_payment("A"), grant=grant, timeout=0)
    await sandbox.wait_until_idle()
    await sandbox.apply_config()
    await sandbox.stop_replicas()
    await sandbox.start_replica()
    assert (await sandbox.wait(pending, 10)).ok
    assert NAME not in json.dumps(await sandbox.read_journal(pending.id))
    assert not (await (await connect_auditor(sandbox)).verify()).findings


@pytest.mark.parametrize("removed_from", [None, "approver_added", "verdict"])
async def test_a_self_approval_is_found_without_payloads(sandbox, tmp_path, removed_from):
    await pay_with_approvals(sandbox, "A")
    records = parse_records(await export_lines(await connect_auditor(sandbox)))
    for record in records:
        if record["type"] == removed_from:
            del record["approver_pseudonym"]
    assert verify_lines(relink_records(records), tmp_path).ok
    forged = json.dumps(records).replace(await get_pseudonym(sandbox), await get_pseudonym(sandbox, "Alice"))
    report = verify_lines(relink_records(json.loads(forged)), tmp_path)
    assert [finding.fault for finding in report.findings] == ["not approved"]
