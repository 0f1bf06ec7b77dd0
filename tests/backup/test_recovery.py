"""After a restore and a recovery, nothing runs twice, comes back or works again."""

import orjson
import pytest

from gateline import Code, Gateway, Status
from gateline.auditor import Selection, erase
from gateline.client.approver import VerdictError
from gateline.core.codes import Receipt
from gateline.core.errors import ConfigError, CredentialError, GrantScopeError, UnavailableError
from gateline.core.times import to_text
from gateline.runtime.backup.create import create_backup
from gateline.testing import Sandbox
from tests.backup.conftest import SETTINGS
from tests.backup.deployments import (
    back_up_sandbox,
    recover_sandbox,
    restore_sandbox,
    verify_chain,
    write_export,
)
from tests.deployment import wait_until
from tests.wire.bank import RULES


def pay_invoice(sandbox, invoice, amount=10, memo="", **options):
    return sandbox.call("pay", {"invoice": invoice, "amount": amount, "memo": memo}, **options)


def send_wire(sandbox, account, key=None):
    return sandbox.call("wire", {"account": account}, idempotency_key=key or account)


def contains_bytes(log, content):
    """Whether the latest value of any key has `content`."""
    for topic, (partition,) in log.topics.items():
        if topic.startswith(("payloads.", "results.", "approvals.", "state.", "memory.")):
            values = {record.key: record.value for record in partition.read_committed(0)[0]}
            if any(content in (value or b"") for value in values.values()):
                return True
    return False


async def test_nothing_runs_twice_comes_back_or_works_again(sandbox, bank, tmp_path):
    operator, old_grant = sandbox.operator, await sandbox.grant()
    harness = await operator.issue_credential("harness", "acme", save=False)
    before = await pay_invoice(sandbox, "before")
    await pay_invoice(sandbox, "personal", memo="Ann's address", context={"subject": "ann"})
    rejected, approved = (
        await pay_invoice(sandbox, "rejected", 500),
        await pay_invoice(sandbox, "approved", 500),
    )
    revoked = await pay_invoice(sandbox, "revoked", 500, grant=(revoked_grant := await sandbox.grant()))
    await back_up_sandbox(sandbox, tmp_path / "backup")

    after = await pay_invoice(sandbox, "after")
    await sandbox.reject(rejected)
    await sandbox.approve(approved)
    await sandbox.reject(await pay_invoice(sandbox, "parked and rejected", 500))
    await operator.revoke_grant(revoked_grant, tenant="acme")
    await sandbox.grant(on_behalf_of="mallory")
    await operator.revoke_person("mallory", tenant="acme")
    await operator.retire_credential(harness.id)
    await operator.remove_approver("acme", "bob")
    await operator.suspend_tenant("globex")
    await operator.disable_tool("remind", tenant="acme")
    await erase(operator, "acme", subject="ann")
    later_grant = await sandbox.grant()
    await sandbox.wait_until_idle()
    exports = [await write_export(sandbox, tmp_path / name, name) for name in ("acme", "globex")]

    await restore_sandbox(sandbox, tmp_path / "backup")
    assert contains_bytes(sandbox.log, b"Ann's address")
    assert (await pay_invoice(sandbox, "after")).code is Code.RECOVERY_REQUIRED
    with pytest.raises(VerdictError) as refusal:
        await sandbox.approve(rejected)
    assert refusal.value.receipt is Receipt.RECOVERY_REQUIRED
    await recover_sandbox(sandbox, *exports)

    assert not contains_bytes(sandbox.log, b"Ann's address")
    assert await (await sandbox.approver()).pending() == []
    codes = [(await sandbox.wait(call)).code for call in (rejected, approved, revoked)]
    assert codes == [Code.APPROVAL_REJECTED, None, Code.GRANT_REVOKED]
    retry = await pay_invoice(sandbox, "before")
    assert (retry.replayed, retry.output) == (True, before.output)
    for invoice, amount in ("after", 10), ("approved", 500):
        retry = await pay_invoice(sandbox, invoice, amount)
        assert (retry.status, retry.replayed, retry.output) == (Status.OK, True, None)
    for invoice in "rejected", "parked and rejected":
        assert (await pay_invoice(sandbox, invoice, 500)).code is Code.APPROVAL_REJECTED
        other_grant = await sandbox.grant(agent="other")
        assert (await pay_invoice(sandbox, invoice, 500, grant=other_grant)).status is Status.DENIED
    assert bank.run_counts == {"before": 1, "personal": 1, "approved": 1, "after": 1}

    for grant in old_grant, revoked_grant, later_grant:
        assert (await pay_invoice(sandbox, "new", grant=grant)).code is Code.GRANT_REVOKED
    with pytest.raises(GrantScopeError, match="grant_revoked"):
        await sandbox.operator.delegate_grant(old_grant, "helper")
    with pytest.raises(GrantScopeError):
        await sandbox.grant(on_behalf_of="mallory")
    assert (await sandbox.call("remind", {"name": "ann"})).code is Code.TOOL_DISABLED
    with pytest.raises(CredentialError, match="retired"):
        await Gateway(harness, sandbox.log).open()
    tenants = {tenant["name"]: tenant for tenant in await sandbox.operator.list_tenants()}
    assert (tenants["acme"]["approvers"], tenants["globex"]["suspended"]) == (["alice"], True)
    assert len(await sandbox.operator.list_grants("acme", agent="bot")) == 1

    assert (await pay_invoice(sandbox, "new")).ok
    await verify_chain(sandbox)
    await verify_chain(sandbox, "globex")
    lost_chain, chain = [*map(orjson.loads, exports[0].read_bytes().splitlines())], await sandbox.chain()
    calls_by_ref = {}
    for record in (*lost_chain, *chain):
        if "ref" in record:
            assert calls_by_ref.setdefault(record["ref"], record["call"]) == record["call"]
    assert after.id in calls_by_ref.values()
    (gap,) = [record for record in chain if record["type"] == "recovered"]
    assert gap["export"] == {"seq": lost_chain[-1]["seq"], "hash": lost_chain[-1]["hash"]}
    assert gap["since"] == lost_chain[-1]["time"] < gap["until"]
    assert gap["restored"] == {
        "keys": 2,
        "charges": 2,
        "rejections": 2,
        "revocations": 2,
        "retirements": 2,
        "disabled_tools": 1,
        "erasures": 1,
    }


async def test_parked_and_unknown_calls_survive_with_their_refs(sandbox, bank, tmp_path):
    parked, unknown = await pay_invoice(sandbox, "parked", 500), await send_wire(sandbox, "open")
    resolved = await send_wire(sandbox, "resolved")
    await back_up_sandbox(sandbox, tmp_path / "backup")
    await (await sandbox.approver()).resolve(resolved.approval_id, done=True)
    export = await write_export(sandbox, tmp_path / "export")
    await restore_sandbox(sandbox, tmp_path / "backup")
    await recover_sandbox(sandbox, export)

    approver = await sandbox.approver()
    assert [request.id for request in await approver.outcomes()] == [unknown.approval_id]
    assert (await send_wire(sandbox, "resolved")).ok
    assert (await send_wire(sandbox, "open")).status is Status.UNKNOWN
    await approver.resolve(unknown.approval_id, done=True)
    await sandbox.approve(parked)
    assert (await sandbox.wait(parked)).ok
    assert bank.run_counts == {"parked": 1, "open": 1, "resolved": 1}
    for call in parked, unknown:
        assert len({record["ref"] for record in await sandbox.chain() if record.get("call") == call.id}) == 1
    await verify_chain(sandbox)


async def test_a_lost_write_with_no_outcome_keeps_its_key_and_lock_until_it_is_resolved(
    sandbox, bank, tmp_path
):
    await back_up_sandbox(sandbox, tmp_path / "backup")
    lost = await send_wire(sandbox, "savings")
    export = await write_export(sandbox, tmp_path / "export")
    await restore_sandbox(sandbox, tmp_path / "backup")
    await recover_sandbox(sandbox, export)

    assert (await send_wire(sandbox, "savings")).status is Status.UNKNOWN
    assert (await send_wire(sandbox, "savings", "another key")).code is Code.RESOURCE_LOCKED
    approver = await sandbox.approver()
    (request,) = await approver.outcomes()
    assert (request.id, request.tool, bank.run_counts["savings"]) == (lost.id, "wire", 1)
    await approver.resolve(request, done=False)
    assert (await send_wire(sandbox, "savings")).ok
    await verify_chain(sandbox)


async def test_a_resend_of_a_lost_write_with_no_key_does_not_run_it_again(sandbox, bank, tmp_path):
    def resend_wire(account):
        return sandbox.call("wire", {"account": account}, deduplicate=True)

    bank.run_counts["done"] = 1  # Only the first attempt has an unknown outcome.
    await back_up_sandbox(sandbox, tmp_path / "backup")
    await (await sandbox.gateway()).acknowledge(await resend_wire("done"))
    await resend_wire("done")
    await resend_wire("unknown")
    export = await write_export(sandbox, tmp_path / "export")
    await restore_sandbox(sandbox, tmp_path / "backup")
    await recover_sandbox(sandbox, export)

    assert (await resend_wire("unknown")).status is Status.UNKNOWN
    replay = await resend_wire("done")
    assert replay.replayed
    assert bank.run_counts == {"done": 3, "unknown": 1}
    await (await sandbox.gateway()).acknowledge(replay)
    approver = await sandbox.approver()
    await approver.resolve(*await approver.outcomes(), done=False)
    for account in "done", "unknown":
        await resend_wire(account)
    assert bank.run_counts == {"done": 4, "unknown": 2}
    await verify_chain(sandbox)


async def test_retired_oncall_and_stage_credentials_do_not_return(sandbox, tmp_path):
    operator = sandbox.operator
    oncall = await operator.issue_credential("oncall", name="dana")
    stage = await operator.issue_credential("stage", name="budget", save=False)
    await back_up_sandbox(sandbox, tmp_path / "backup")
    for credential in oncall, stage:
        await operator.retire_credential(credential.id)
    export = await write_export(sandbox, tmp_path / "export")
    await restore_sandbox(sandbox, tmp_path / "backup")
    assert {oncall.id, stage.id} <= (await sandbox.operator.read_control()).credentials.keys()
    (warning,) = (await recover_sandbox(sandbox, export)).warnings

    assert f"{stage.id} of stage budget" in warning
    assert {oncall.id, stage.id}.isdisjoint((await sandbox.operator.read_control()).credentials)
    await verify_chain(sandbox)


async def test_spending_is_restored_once_however_often_recovery_runs(sandbox, tmp_path):
    for index in range(5):
        await pay_invoice(sandbox, f"before {index}", 100)
    await back_up_sandbox(sandbox, tmp_path / "backup")
    await pay_invoice(sandbox, "refused", 100, "refuse")
    for index in range(14):
        await pay_invoice(sandbox, f"after {index}", 100)
    export = await write_export(sandbox, tmp_path / "export")
    await restore_sandbox(sandbox, tmp_path / "backup")
    await recover_sandbox(sandbox, export)
    await recover_sandbox(sandbox, export, export)

    assert (await pay_invoice(sandbox, "refused", 100)).ok
    assert (await pay_invoice(sandbox, "over the cap", 1)).code is Code.BUDGET_EXCEEDED
    await sandbox.advance("31d")
    assert (await pay_invoice(sandbox, "next month", 100)).ok


async def test_an_export_with_payloads_also_detects_a_conflict(sandbox, tmp_path):
    await back_up_sandbox(sandbox, tmp_path / "backup")
    await pay_invoice(sandbox, "after")
    export = await write_export(sandbox, tmp_path / "export", payloads=True)
    await restore_sandbox(sandbox, tmp_path / "backup")
    await recover_sandbox(sandbox, export)
    assert (await pay_invoice(sandbox, "after")).replayed
    assert (await pay_invoice(sandbox, "after", 20)).code is Code.IDEMPOTENCY_CONFLICT


async def test_a_keys_generation_and_a_sessions_labels_are_restored(sandbox, bank, tmp_path):
    await back_up_sandbox(sandbox, tmp_path / "backup")
    for _ in range(2):
        await sandbox.advance("3h")
        await sandbox.call("remind", {"name": "ann"})
    await sandbox.call("read_statement", grant=await sandbox.grant(session="chat"))
    export = await write_export(sandbox, tmp_path / "export")
    await restore_sandbox(sandbox, tmp_path / "backup")
    await recover_sandbox(sandbox, export)

    assert (await sandbox.call("remind", {"name": "ann"})).replayed
    await sandbox.advance("3h")
    await sandbox.call("remind", {"name": "ann"}, grant=await sandbox.grant(session="chat"))
    assert bank.run_counts["ann"] == 3
    (start,) = [record for record in await sandbox.chain() if record["type"] == "started"]
    assert start["decision"]["session_labels"] == ["private"]
    await verify_chain(sandbox)


async def test_retired_keys_and_a_deleted_tenant_do_not_return(sandbox, tmp_path):
    operator = sandbox.operator
    await operator.create_tenant("initech")
    old_keys = {key.kind: key.id for key in await operator.list_keys()}
    await back_up_sandbox(sandbox, tmp_path / "backup")
    await operator.rotate_grant_key()
    await operator.retire_grant_key(old_keys["grant"])
    await operator.rotate_head_key()
    await operator.retire_head_key(old_keys["head"])
    await operator.delete_tenant("initech")
    await sandbox.chain("initech")
    records = await sandbox.read_records("audit.initech")
    (export := tmp_path / "export").write_bytes(b"\n".join(record.value for record in records))
    await restore_sandbox(sandbox, tmp_path / "backup")
    (warning,) = (await recover_sandbox(sandbox, export)).warnings

    assert "has a new one" in warning
    assert {old_keys["grant"], old_keys["head"]}.isdisjoint(
        key.id for key in await sandbox.operator.list_keys()
    )
    assert (await sandbox.operator.read_control()).deleted_tenants["initech"]["phase"] == "deleted"
    assert (await pay_invoice(sandbox, "new")).ok
    await verify_chain(sandbox)


async def test_each_uncovered_interval_is_named_and_must_be_accepted(sandbox, tmp_path):
    backup = await back_up_sandbox(sandbox, tmp_path / "backup")
    await sandbox.advance("1h")
    await pay_invoice(sandbox, "after")
    await sandbox.operator.update_tenant("acme", caps={"usd": {"max": "1000", "per": "30d"}})
    export = await write_export(sandbox, tmp_path / "export", selection=Selection(to_text(backup.time)))
    last_time = (await sandbox.chain())[-1]["time"]
    await restore_sandbox(sandbox, tmp_path / "backup")
    summary = await recover_sandbox(sandbox, export, accept_data_loss=False)

    acme, globex = summary.tenants
    assert (acme.since, acme.counts["keys"], globex.since) == (last_time, 1, backup.time)
    assert acme.actions.omitted_counts == {"tenant_changed": 1}
    assert not summary.is_recovered
    assert (await pay_invoice(sandbox, "new")).code is Code.RECOVERY_REQUIRED
    assert "run `gateline recover`" in (await sandbox.apply_config())[-1]
    assert (await pay_invoice(sandbox, "new")).code is Code.RECOVERY_REQUIRED


async def test_a_damaged_incomplete_or_foreign_export_is_refused(sandbox, bank, tmp_path):
    await back_up_sandbox(sandbox, tmp_path / "backup")
    await pay_invoice(sandbox, "after")
    lines = (await write_export(sandbox, tmp_path / "export")).read_bytes().splitlines()
    async with Sandbox(bank.registry, RULES, settings=SETTINGS) as other:
        foreign_lines = (await write_export(other, tmp_path / "foreign")).read_bytes().splitlines()
    await restore_sandbox(sandbox, tmp_path / "backup")
    for content, message in [
        ([*lines[:-1], lines[-1].replace(b'"done"', b'"not_done"')], "does not match its hash"),
        ([*lines[:-1], lines[-1][:50]], "is not a chain record"),
        ([*lines[:-2], lines[-1]], f"lack the record before record {len(lines)}"),
        (foreign_lines, "from another deployment"),
        ([], "has no audit records"),
    ]:
        (tmp_path / "export").write_bytes(b"\n".join(content))
        with pytest.raises(ConfigError, match=message):
            await recover_sandbox(sandbox, tmp_path / "export")
    assert (await pay_invoice(sandbox, "after")).code is Code.RECOVERY_REQUIRED


async def test_recovery_waits_for_a_stopped_stage_and_can_be_repeated(sandbox, bank, tmp_path):
    await back_up_sandbox(sandbox, tmp_path / "backup")
    await pay_invoice(sandbox, "after")
    export = await write_export(sandbox, tmp_path / "export")
    await restore_sandbox(sandbox, tmp_path / "backup")
    await sandbox.stop_replicas()
    with pytest.raises(UnavailableError, match="has not processed"):
        await recover_sandbox(sandbox, export, timeout=0.3)
    await sandbox.start_replica()
    assert (await pay_invoice(sandbox, "after")).code is Code.RECOVERY_REQUIRED
    await recover_sandbox(sandbox, export)
    assert (await pay_invoice(sandbox, "after")).replayed


async def test_a_write_that_was_running_at_the_backup_gets_its_outcome_from_the_export(
    sandbox, bank, tmp_path, monkeypatch
):
    monkeypatch.setattr("gateline.runtime.backup.create.RUNNING_CALL_TIMEOUT", 0)
    running = await pay_invoice(sandbox, "slow", memo="wait", timeout=0)
    await wait_until(lambda: bank.run_counts)
    await create_backup(sandbox.operator, tmp_path / "backup")
    bank.release_event.set()
    assert (await sandbox.wait(running)).ok
    export = await write_export(sandbox, tmp_path / "export")
    await restore_sandbox(sandbox, tmp_path / "backup", delay_ms=1000)
    (acme, _) = (await recover_sandbox(sandbox, export)).tenants

    assert (await sandbox.wait(running)).ok
    assert (await pay_invoice(sandbox, "slow", memo="wait")).replayed
    assert (bank.run_counts, acme.counts) == ({"slow": 1}, {})
    await verify_chain(sandbox)


async def test_two_restores_of_one_backup_share_no_ref_and_no_grant(sandbox, tmp_path):
    await back_up_sandbox(sandbox, tmp_path / "backup")
    refs, grants = set(), []
    for _ in range(2):
        await restore_sandbox(sandbox, tmp_path / "backup")
        await recover_sandbox(sandbox)
        grants.append(await sandbox.grant())
        await pay_invoice(sandbox, "new")
        refs |= {record["ref"] for record in await sandbox.chain() if "ref" in record}
    assert len(refs) == 2
    assert (await pay_invoice(sandbox, "x", grant=grants[0])).code is Code.GRANT_REVOKED
    await sandbox.operator.revoke_agent("bot", tenant="acme")
    assert (await pay_invoice(sandbox, "x", grant=grants[1])).code is Code.GRANT_REVOKED
    assert (await pay_invoice(sandbox, "x", grant=await sandbox.grant())).ok
