"""Listing and redelivering quarantined messages and dead letters."""

import json
from contextlib import aclosing
from unittest.mock import patch

import pytest

from gateline.client.oncall import OnCall
from gateline.core.errors import ConfigError, GatelineError, NotFoundError
from gateline.oncall.dead_letters import list_dead_letters, redeliver_message
from gateline.stages.audit import AuditStage
from gateline.stream.log import Partition
from gateline.testing import Sandbox
from tests.faults.test_stage_errors import OPTIONS, PaymentService, fail_settlements, has_affected_output


@pytest.fixture
async def sandbox():
    async with Sandbox(PaymentService().registry, **OPTIONS) as sandbox:
        yield sandbox


async def list_entries(sandbox):
    await sandbox.wait_until_idle()
    return await list_dead_letters(sandbox.operator)


async def test_a_quarantined_message_is_listed_without_content_and_redelivered_on_request(sandbox):
    with fail_settlements(has_affected_output):
        await sandbox.call("send_payment", {"order": "affected"})
        (entry,) = await list_entries(sandbox)
        assert (entry["kind"], entry["stage"]) == ("quarantined", "idempotency")
        assert entry["cause"].endswith(": KeyError") and "affected" not in json.dumps(entry)
        with pytest.raises(GatelineError, match=f"failed on {entry['id']} again"):
            await redeliver_message(sandbox.operator, entry["id"])
    assert "has processed" in await redeliver_message(sandbox.operator, entry["id"])
    assert await list_entries(sandbox) == []
    assert (await sandbox.call("send_payment", {"order": "affected"})).replayed


async def test_a_dead_letter_is_redelivered_only_once_after_each_failure(sandbox):
    await sandbox.wait_until_idle()
    with patch.object(AuditStage, "decode_message", side_effect=ValueError):
        await sandbox.operator.suspend_tenant("acme")
        (entry,) = await list_entries(sandbox)
        await redeliver_message(sandbox.operator, entry["id"])
        assert [(entry["kind"], entry["count"]) for entry in await list_entries(sandbox)] == [
            ("dead letter", 2)
        ]
    await redeliver_message(sandbox.operator, entry["id"])
    assert [entry["kind"] for entry in await list_entries(sandbox)] == ["redelivered"]
    with pytest.raises(ConfigError, match="redelivered already"):
        await redeliver_message(sandbox.operator, entry["id"])
    assert (
        sum(b"tenant_suspended" in record.value for record in await sandbox.read_records("audit.acme")) == 1
    )
    with pytest.raises(NotFoundError):
        await redeliver_message(sandbox.operator, "unknown")


async def test_every_record_for_a_deleted_audit_topic_is_counted(sandbox):
    await sandbox.wait_until_idle()
    event_count = len(await sandbox.read_journal())
    await sandbox.log.delete_topics(["audit.acme"])
    for order in "abc":
        await sandbox.call("send_payment", {"order": order})
    assert [entry["topic"] for entry in await list_entries(sandbox)] == ["audit.acme"]
    await sandbox.advance("3m")
    (entry,) = await list_entries(sandbox)
    assert entry["count"] == len(await sandbox.read_journal()) - event_count
    with pytest.raises(ConfigError, match="nothing to redeliver"):
        await redeliver_message(sandbox.operator, entry["id"])


async def test_redelivering_an_unsigned_copy_does_not_repeat_the_signed_request(sandbox):
    async with OnCall(await sandbox.operator.issue_credential("oncall", name="dana"), sandbox.log) as oncall:
        await oncall.suspend_tenant("acme")
    await sandbox.operator.resume_tenant("acme")
    (request,) = await sandbox.read_records("oncall-requests")
    async with aclosing(await sandbox.log.open_writer()) as writer:
        await writer.write_records({Partition("oncall-requests"): [(b"copy", request.value, ())]})
    (entry,) = await list_entries(sandbox)
    await redeliver_message(sandbox.operator, entry["id"])
    await sandbox.wait_until_idle()
    assert not (await sandbox.operator.read_control()).suspended
