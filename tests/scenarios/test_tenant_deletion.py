"""A deleted tenant leaves only its audit chain, and its neighbours are unaffected."""

import asyncio
import json
from contextlib import closing
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from gateline.auditor.erasure import list_erasures
from gateline.cli import build_app
from gateline.client.operator.stage_state import StateReplica
from gateline.core.errors import ConfigError, NotFoundError, UnavailableError
from gateline.stream.topology import load_topology
from gateline.testing import Sandbox
from tests.auditor.bank import RULES, Bank, build_payment, connect_auditor, verify_lines
from tests.deployment import wait_until

SETTINGS = {
    "tenants": {
        "acme": {"approvers": ["alice", "bob"]},
        "globex": {"approvers": ["gina"], "caps": {"usd": {"max": "900", "per": "1h", "by": "on_behalf_of"}}},
    }
}


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture
async def sandbox(bank):
    async with Sandbox(bank.registry, RULES, settings=SETTINGS) as sandbox:
        yield sandbox


@pytest.fixture
async def deployment(deploy, bank):
    async with deploy(bank.registry, policy=RULES, settings=SETTINGS) as deployment:
        yield deployment


async def undeclare_globex(deployment):
    deployment.config = replace(deployment.config, tenants={"acme": deployment.config.tenants["acme"]})
    return await deployment.apply_config()


async def make_calls(deployment, tenant):
    """Leave a finished, a parked and an unknown call, and return their results."""
    gateway = await deployment.gateway(tenant)
    grant = await deployment.grant(tenant=tenant, on_behalf_of="carol", session="chat")
    payments = [(f"{tenant}-A",), (f"{tenant}-B", 500), (f"{tenant}-C", 10, "fail")]
    return grant, [await gateway.call("pay", build_payment(*payment), grant=grant) for payment in payments]


async def read_state(deployment):
    entries = {}
    for name, spec in load_topology().get_stage_instances(deployment.config.tools).items():
        with closing(StateReplica(deployment.operator.log, spec, 0)) as replica:
            await replica.read_changes()
            for key in replica.list_keys(""):
                is_shared = key.startswith(("position", "recent/", "next-offset/")) or "/input-offset" in key
                if (
                    not is_shared
                    and not (name == "erasure" and "/acme/" in key)
                    and not key.startswith(("job/", "check/"))
                ):
                    entries[name, key] = replica.get(key)
    return entries


async def check_deleted(deployment, state_before):
    state = await read_state(deployment)
    assert state.keys() == state_before.keys()
    assert "globex" not in json.dumps(list(state.values()))
    assert state["approval", "counts"] == state_before["approval", "counts"]
    topics = await deployment.operator._admin.list_topics()
    assert [topic for topic in topics if topic.endswith(".globex")] == ["audit.globex"]
    for topic in "control", "control.desk", "secrets.schema", "secrets.grant":
        entries = {record.key: record.value for record in await deployment.read_records(topic)}
        keys = [key for key, value in entries.items() if value and b"globex" in key + value]
        assert [key for key in keys if not key.startswith(b"policy_history/")] == (
            [b"deleted_tenants/globex"] if topic == "control" else []
        )
    assert not list(deployment.data_directory.glob("credentials/**/globex/**/*.json"))
    return [record.value + b"\n" for record in await deployment.read_records("audit.globex")]


async def test_only_the_chain_remains_and_a_neighbour_is_whole(deployment, tmp_path, monkeypatch):
    grant, (_, parked, _) = await make_calls(deployment, "acme")
    await wait_until(lambda: has_no_open_call(deployment))
    await deployment.chain("globex")
    state_before = await read_state(deployment)
    del state_before["audit", "head/globex"]
    _, (_, _, unknown) = await make_calls(deployment, "globex")
    await deployment.operator.revoke_person("carol", tenant="globex")
    await undeclare_globex(deployment)
    assert (await deployment.operator.delete_tenant("globex"))["unresolved_count"] == 1
    await check_deleted(deployment, state_before)
    monkeypatch.setenv("GATELINE_HOME", str(deployment.data_directory))
    assert "pass --yes" in str((await run_command("tenant", "delete", "acme")).exception)
    deleted = await run_command("tenant", "delete", "globex", "--export", tmp_path / "chain")
    assert not deleted.exception and "`gateline audit erasures` shows when" in deleted.stdout
    report = verify_lines(lines := (tmp_path / "chain").read_bytes().splitlines(keepends=True), tmp_path)
    assert report.ok and report.erased_payloads and "signature" in report.checked
    assert json.loads(lines[-1])["unresolved"] == [unknown.id]
    gateway = await deployment.gateway()
    assert (await gateway.call("pay", build_payment("acme-A"), grant=grant)).replayed
    for name in "alice", "bob":
        await (await deployment.approver(name)).approve(parked.approval_id)
    assert (await gateway.wait(parked.id, timeout=60)).ok
    assert not (await (await connect_auditor(deployment)).verify()).findings
    assert not any("globex" in line for line in await deployment.apply_config())


async def run_command(*arguments):
    return await asyncio.to_thread(CliRunner().invoke, build_app("tenant"), list(map(str, arguments)))


async def has_no_open_call(deployment):
    keys = [key for _, key in await read_state(deployment)]
    return sum(key.startswith("held/") for key in keys) == 1 and any("/output/" in key for key in keys)


@pytest.mark.parametrize("commit_count", range(1, 6))
async def test_an_interrupted_deletion_is_reported_and_can_be_finished(sandbox, monkeypatch, commit_count):
    await make_calls(sandbox, "acme")
    await sandbox.wait_until_idle()
    state_before = await read_state(sandbox)
    del state_before["audit", "head/globex"]
    await make_calls(sandbox, "globex")
    await undeclare_globex(sandbox)
    commit_change, counts = sandbox.operator._commit_exclusive_change, iter(range(commit_count, -1, -1))

    async def commit_or_crash(populate_change):
        if next(counts) == 1 and commit_count > 1:
            raise OSError("killed")
        return await commit_change(populate_change)

    with monkeypatch.context() as patch, pytest.raises((OSError, UnavailableError)):
        if commit_count == 1:
            await sandbox.crash_replicas()
        else:
            patch.setattr(sandbox.operator, "_commit_exclusive_change", commit_or_crash)
        await sandbox.operator.delete_tenant("globex", timeout=0.01 if commit_count == 1 else 60)
    assert any("was interrupted" in line for line in await sandbox.apply_config())
    await sandbox.crash_replicas()
    await sandbox.start_replica()
    await sandbox.operator.delete_tenant("globex")
    records = list(map(json.loads, await check_deleted(sandbox, state_before)))
    assert [record["type"] for record in records].index("tenant_deleted") == len(records) - 1
    assert [record["code"] for record in records if record["type"] == "refused"] == ["grant_revoked"]


async def test_the_removal_from_shared_topics_is_tracked_as_an_erasure(sandbox):
    await make_calls(sandbox, "globex")
    await undeclare_globex(sandbox)
    await sandbox.operator.delete_tenant("globex")
    await sandbox.advance("1m")
    (erasure,) = await list_erasures(sandbox.operator, "globex")
    assert (erasure["by"], erasure["completed"]) == ("tenant", None)
    assert "segments" in erasure["pending"]


async def test_a_running_call_is_awaited_and_recorded(sandbox, bank):
    gateway, grant = await sandbox.gateway("globex"), await sandbox.grant(tenant="globex")
    await gateway.call("pay", build_payment("A", memo="hang"), grant=grant, timeout=0)
    await wait_until(lambda: bank.run_counts["A"])
    await undeclare_globex(sandbox)
    with pytest.raises(UnavailableError, match="closed but not yet deleted"):
        await sandbox.operator.delete_tenant("globex", timeout=0.3)
    with pytest.raises(ConfigError, match="cannot be undone"):
        await sandbox.operator.resume_tenant("globex")
    assert (await gateway.call("look_up", grant=grant)).code == "grant_revoked"
    asyncio.get_running_loop().call_soon(bank.unblock_event.set)
    await sandbox.operator.delete_tenant("globex")
    assert [record["outcome"] for record in await sandbox.chain("globex") if "outcome" in record] == ["done"]


async def test_a_declared_tenant_is_refused_and_a_deleted_name_is_never_reused(sandbox):
    declaring_config, operator = sandbox.config, sandbox.operator
    with pytest.raises(ConfigError, match="still declares tenant 'globex'"):
        await operator.delete_tenant("globex")
    with pytest.raises(NotFoundError):
        await operator.delete_tenant("initech")
    for _ in range(2):
        assert any("`gateline tenant delete globex`" in line for line in await undeclare_globex(sandbox))
    await operator.create_tenant("initech")
    for tenant in "globex", "initech", "initech":
        await operator.delete_tenant(tenant)
    with pytest.raises(ConfigError, match="cannot be used again"):
        await operator.create_tenant("initech")
    sandbox.config = declaring_config
    with pytest.raises(ConfigError, match="cannot be used again"):
        await sandbox.apply_config()
