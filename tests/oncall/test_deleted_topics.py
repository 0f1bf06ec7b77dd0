"""A tenant whose audit or payloads topic is deleted runs no calls until `apply`, and loses no event."""

import asyncio

import pytest

from gateline import Auditor, Code
from gateline.auditor import erase, list_erasures
from gateline.stages.common import chain_rebuild
from gateline.stages.erasure import selector_index
from gateline.stream.log import Partition
from gateline.stream.topology import load_topology
from tests.backup.conftest import bank, sandbox  # noqa: F401
from tests.backup.deployments import verify_chain
from tests.backup.test_recovery import pay_invoice

# ruff: noqa: F811


async def pay_as_other_tenant(sandbox):
    gateway, grant = await sandbox.gateway("globex"), await sandbox.grant(tenant="globex")
    return await gateway.call("pay", {"invoice": "other", "amount": 1}, grant=grant)


async def recreate_topics(sandbox):
    await sandbox.apply_config()
    await sandbox.advance(11)


@pytest.mark.parametrize("topic", ["audit.acme", "payloads.acme"])
async def test_calls_are_refused_until_apply_and_other_tenants_are_served(sandbox, bank, topic):
    grant = await sandbox.grant()
    await sandbox.chain()
    await sandbox.log.delete_topics([topic])
    await pay_invoice(sandbox, "detects the deletion", grant=grant)
    await sandbox.advance(1)
    await sandbox.stop_replicas()
    await sandbox.start_replica()
    assert (await pay_invoice(sandbox, "refused", grant=grant)).code is Code.AUDIT_UNAVAILABLE
    assert (await pay_as_other_tenant(sandbox)).ok
    assert not bank.run_counts["refused"]

    await recreate_topics(sandbox)
    assert (await pay_invoice(sandbox, "refused", grant=grant)).ok
    chain = await sandbox.chain()
    assert [record["topic"] for record in chain if record["type"] == "topic_recreated"] == [topic]
    assert [record["code"] for record in chain if record["type"] == "refused"] == ["audit_unavailable"]


async def test_a_queued_call_does_not_start(sandbox, bank):
    grant = await sandbox.grant()
    await sandbox.stop_replicas()
    await sandbox.start_replica("gates")
    queued = await pay_invoice(sandbox, "queued", grant=grant, timeout=0)
    await sandbox.advance(1)
    await sandbox.log.delete_topics(["audit.acme"])
    await sandbox.grant()
    await sandbox.advance(1)
    await sandbox.start_replica("executor")
    assert (await sandbox.wait(queued)).code is Code.AUDIT_UNAVAILABLE
    assert not bank.run_counts


@pytest.mark.parametrize("step_bytes", [1, 2**20])
@pytest.mark.parametrize("has_events_while_missing", [False, True])
async def test_the_rebuilt_chain_has_the_same_records(
    sandbox, monkeypatch, step_bytes, has_events_while_missing
):
    monkeypatch.setattr(chain_rebuild, "_MAX_JOURNAL_BYTES_PER_STEP", step_bytes)
    grant = await sandbox.grant()
    await pay_invoice(sandbox, "first", grant=grant)
    await pay_as_other_tenant(sandbox)
    original_chain = await sandbox.chain()
    await sandbox.log.delete_topics(["audit.acme"])
    if has_events_while_missing:
        await pay_invoice(sandbox, "second", grant=grant)
        await sandbox.advance(1)
    await recreate_topics(sandbox)
    assert (await sandbox.chain())[: len(original_chain)] == original_chain
    await verify_chain(sandbox)
    assert (await pay_invoice(sandbox, "third", grant=grant)).ok
    await verify_chain(sandbox)


async def test_a_journal_that_was_trimmed_gives_a_chain_that_fails_verification(sandbox):
    await pay_invoice(sandbox, "first")
    await sandbox.chain()
    partition = Partition("journal", (await sandbox.operator.read_control()).tenants["acme"]["partition"])
    await sandbox.log.delete_records(partition, *await sandbox.log.fetch_end_offsets([partition]))
    await sandbox.log.delete_topics(["audit.acme"])
    await recreate_topics(sandbox)
    assert (await pay_invoice(sandbox, "second")).ok
    await sandbox.advance(1)
    assert not (await (await sandbox.get_client(Auditor, "auditor", "acme")).verify()).ok


async def test_an_erasure_by_person_finds_calls_at_their_new_offsets(sandbox, monkeypatch):
    monkeypatch.setattr(selector_index, "BLOCK_SIZE", 4)
    for number in range(6):
        await pay_invoice(sandbox, f"other {number}")
        await sandbox.advance(1)
    await pay_invoice(sandbox, "ann's", grant=await sandbox.grant(on_behalf_of="ann"))
    await sandbox.advance(130)
    await sandbox.stop_replicas()
    await sandbox.start_replica(*(name for name in load_topology().stages if name != "erasure"))
    await sandbox.log.delete_topics(["audit.acme"])
    await recreate_topics(sandbox)
    for number in range(12):
        await pay_invoice(sandbox, f"later {number}")
    await sandbox.start_replica("erasure")
    await erase(sandbox.operator, "acme", on_behalf_of="ann")
    (status,) = await list_erasures(sandbox.operator, "acme")
    assert status["call_count"] == 1


async def test_an_erasure_waits_while_the_chain_is_being_rebuilt(sandbox, monkeypatch):
    async def postpone_rebuild(rebuilder, context):
        pass

    await pay_invoice(sandbox, "ann's", grant=await sandbox.grant(on_behalf_of="ann"))
    await sandbox.chain()
    await sandbox.log.delete_topics(["audit.acme"])
    with monkeypatch.context() as patch:
        patch.setattr(chain_rebuild.ChainRebuilder, "advance_rebuilds", postpone_rebuild)
        await recreate_topics(sandbox)
        erasure = asyncio.create_task(erase(sandbox.operator, "acme", on_behalf_of="ann"))
        for _ in range(3):
            await sandbox.advance(1)
        (status,) = await list_erasures(sandbox.operator, "acme")
        assert "is not rebuilt yet" in status["pending"]
    for _ in range(10):
        await sandbox.advance(1)
    assert (await erasure)["call_count"] == 1
