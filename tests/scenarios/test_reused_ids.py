"""Compaction of `results` keeps each proposal's latest result, even if several proposals have one id."""

import pytest

from gateline.auditor import erase
from gateline.stream.log import Partition
from gateline.testing import Sandbox
from tests.auditor.bank import RULES, Bank, build_payment


@pytest.fixture
async def sandbox():
    async with Sandbox(
        Bank().registry, RULES, settings={"tenants": {"acme": {"approvers": ["alice"]}}}
    ) as app:
        yield app


async def wait_after_compaction(sandbox, call_id):
    await sandbox.wait_until_idle()
    records = await sandbox.read_records("results.acme")
    latest_offsets = {record.key: record.offset for record in records}
    for record in records:
        record.is_marker = record.offset != latest_offsets[record.key]  # Readers skip a marker.
    return await (await sandbox.gateway()).wait(call_id, timeout=0)


async def use_plain_keys(sandbox, monkeypatch):
    """Publish proposals as 0.1.0 does."""
    gateway = await sandbox.gateway()
    sign_record = gateway._sign_record
    monkeypatch.setattr(
        gateway, "_sign_record", lambda call_id, value: (call_id.encode(), *sign_record(call_id, value)[1:])
    )


@pytest.mark.parametrize("has_plain_keys", [False, True])
@pytest.mark.parametrize("is_erased", [False, True])
async def test_a_late_duplicates_refusal_does_not_replace_ok(sandbox, monkeypatch, has_plain_keys, is_erased):
    if has_plain_keys:
        await use_plain_keys(sandbox, monkeypatch)
    paid = await sandbox.call("pay", build_payment("A"))
    (proposal,) = await sandbox.read_records("proposals")
    await sandbox.advance("6m")
    sandbox.log.append_records(Partition("proposals"), [(proposal.key, proposal.value, proposal.headers)])
    await sandbox.wait_until_idle()
    assert b"deadline_passed" in (await sandbox.read_records("results.acme"))[-1].value
    assert has_plain_keys == any(
        r.key == paid.id.encode() for r in await sandbox.read_records("results.acme")
    )
    if is_erased:
        await erase(sandbox.operator, "acme", calls=paid.id)
    result = await wait_after_compaction(sandbox, paid.id)
    assert (result.status, result.output is None) == ("OK", is_erased)


@pytest.mark.parametrize("tool", ["pay", "missing"], ids=["joined", "refused"])
async def test_a_duplicate_does_not_hide_a_parked_call_or_its_later_result(sandbox, tool):
    parked = await sandbox.call("pay", arguments := build_payment("A", 500))
    await sandbox.call(tool, arguments, call_id=parked.id, timeout=0.05)
    assert (await wait_after_compaction(sandbox, parked.id)).status == "APPROVAL_REQUIRED"
    await sandbox.reject(parked)
    assert (await wait_after_compaction(sandbox, parked.id)).code == "approval_rejected"


async def test_a_resolved_outcome_is_selected_although_a_duplicates_refusal_precedes_it(sandbox):
    unknown = await sandbox.call("pay", build_payment("A", memo="fail"))
    await sandbox.call("missing", call_id=unknown.id)
    await (await sandbox.approver()).resolve(unknown.id, done=True)
    assert (await wait_after_compaction(sandbox, unknown.id)).status == "OK"


async def test_a_refusal_does_not_hide_a_later_proposal_that_ran(sandbox):
    refused = await sandbox.call("missing")
    await sandbox.call("pay", build_payment("A"), call_id=refused.id)
    assert (await wait_after_compaction(sandbox, refused.id)).status == "OK"
