"""Each toolset's control topic has what its executor needs, and nothing else."""

import asyncio
from contextlib import aclosing

import pytest

from gateline import Operator, SideEffect, ToolRegistry, tool
from gateline.core.codes import Refusal
from gateline.core.errors import UnavailableError
from gateline.core.grants import check_grant_active, read_grant
from gateline.stream.log import Partition
from gateline.stream.memory import MemoryWriter
from gateline.stream.tables import ControlTables
from gateline.testing import Sandbox
from gateline.tools import RegistryToolset
from tests.deployment import ALLOW_ALL


@tool(capability="shop:read", side_effect=SideEffect.READ)
async def get_order() -> None: ...


@tool(capability="bank:read", side_effect=SideEffect.READ)
async def get_balance() -> None: ...


def build_toolset(*tools):
    return RegistryToolset(ToolRegistry(tools))


@pytest.fixture
async def sandbox():
    toolsets = {"shop": build_toolset(get_order), "bank": build_toolset(get_balance)}
    async with Sandbox(toolsets, ALLOW_ALL) as sandbox:
        await sandbox.stop_replicas()
        yield sandbox


async def read_toolset_control(sandbox, toolset):
    async with aclosing(ControlTables(sandbox.log, [f"control.{toolset}"])) as tables:
        return await tables.refresh_control()


async def is_revoked_at(sandbox, toolset, token):
    grant = read_grant(token, (await sandbox.operator.read_control()).grant_keys)
    control = await read_toolset_control(sandbox, toolset)
    assert grant["signer"] in control.grant_keys
    try:
        check_grant_active(grant, control, sandbox.log.get_time_ms())
    except Refusal:
        return True
    return False


def pause_next_write(monkeypatch, is_target):
    """Pause the next write for which `is_target(records)` is true. Returns the events (paused, resume)."""
    write_records, paused, resume = MemoryWriter.write_records, asyncio.Event(), asyncio.Event()

    async def write_after_resume(writer, records):
        if not paused.is_set() and is_target(records):
            paused.set()
            await resume.wait()
        return await write_records(writer, records)

    monkeypatch.setattr(MemoryWriter, "write_records", write_after_resume)
    return paused, resume


def has_key_prefix(prefix):
    return lambda records: any(key.startswith(prefix) for key, _, _ in records.get(Partition("control"), ()))


def create_second_operator(sandbox):
    return Operator(sandbox.operator.credential, None, sandbox.log, sandbox.log)


async def test_the_topic_has_only_the_entries_that_its_executor_needs(sandbox):
    operator = sandbox.operator
    grant_id = await operator.revoke_grant(await sandbox.grant(), tenant="acme")
    await operator.revoke_agent("bot", tenant="acme")
    await operator.suspend_tenant("globex")
    await operator.create_tenant("initech")
    full_control = await operator.read_control()
    (key_id,), (head_key_id,) = full_control.grant_keys, full_control.head_keys
    assert {record.key.decode() for record in await sandbox.read_records("control.shop")} == {
        "versions/format",
        "settings/deployment",
        "tools/get_order",
        f"grant_keys/{key_id}",
        f"head_keys/{head_key_id}",
        f"revoked_grants/acme/{grant_id}",
        "revoked_agents/acme/bot",
        "suspended/globex",
    }
    control = await read_toolset_control(sandbox, "shop")
    assert control.tools["get_order"] == (await operator.read_control()).tools["get_order"]
    assert control.deployment == {
        "partitions": 1,
        "max_tool_timeout": sandbox.config.max_tool_timeout,
        "generation": 0,
        "toolsets": ["shop"],
    }


async def test_a_resumed_tenant_and_a_retired_key_are_removed(sandbox):
    operator = sandbox.operator
    (old_key_id,) = (await operator.read_control()).grant_keys
    await operator.suspend_tenant("acme")
    await operator.resume_tenant("acme")
    new_key_id = await operator.rotate_grant_key()
    await operator.retire_grant_key(old_key_id)
    control = await read_toolset_control(sandbox, "shop")
    assert (control.suspended, list(control.grant_keys)) == ({}, [new_key_id])


async def test_a_removed_toolset_loses_its_tools_and_still_receives_revocations(sandbox):
    sandbox.toolsets = {"shop": build_toolset(get_order, get_balance)}
    await sandbox.apply_config()
    await sandbox.operator.revoke_grant(token := await sandbox.grant(), tenant="acme")
    bank, shop = [await read_toolset_control(sandbox, name) for name in ("bank", "shop")]
    assert (bank.tools, bank.deployment["toolsets"]) == ({}, [])
    assert set(shop.tools) == {"get_order", "get_balance"}
    assert await is_revoked_at(sandbox, "bank", token)


async def test_an_unchanged_apply_writes_nothing(sandbox):
    partitions = [Partition("control"), Partition("control.shop")]
    end_offsets = await sandbox.log.fetch_end_offsets(partitions)
    await sandbox.apply_config()
    assert await sandbox.log.fetch_end_offsets(partitions) == end_offsets


@pytest.mark.parametrize("revocation_kind", ["grant", "agent"])
@pytest.mark.parametrize("paused_key", [b"revoked_", b"toolset_topics/", b"settings/"])
async def test_a_revocation_holds_at_a_toolset_that_is_added_concurrently(
    sandbox, monkeypatch, revocation_kind, paused_key
):
    token, other_token = await sandbox.grant(), await sandbox.grant(agent="other")
    sandbox.toolsets["mail"] = build_toolset()
    async with create_second_operator(sandbox) as operator:
        revocation = (
            operator.revoke_grant(token, tenant="acme")
            if revocation_kind == "grant"
            else operator.revoke_agent("bot", tenant="acme")
        )
        operations = [revocation, sandbox.apply_config()]
        first, second = operations if paused_key == b"revoked_" else reversed(operations)
        paused, resume = pause_next_write(monkeypatch, has_key_prefix(paused_key))
        task = asyncio.create_task(first)
        await paused.wait()
        await second
        resume.set()
        await task
    assert await is_revoked_at(sandbox, "mail", token)
    assert not await is_revoked_at(sandbox, "mail", other_token)


async def test_a_slow_revocation_does_not_undo_a_later_one(sandbox, monkeypatch):
    await sandbox.grant()
    async with create_second_operator(sandbox) as operator:
        paused, resume = pause_next_write(monkeypatch, has_key_prefix(b"revoked_agents/"))
        task = asyncio.create_task(operator.revoke_agent("bot", tenant="acme"))
        await paused.wait()
        await sandbox.operator.revoke_agent("bot", tenant="acme")
        await sandbox.operator.revoke_agent("bot", tenant="acme")
        resume.set()
        await task
    records = await sandbox.read_records("control")
    epochs = [int(record.value) for record in records if record.key == b"revoked_agents/acme/bot"]
    assert epochs == sorted(epochs)


async def test_a_grant_issued_before_the_revocation_commits_is_revoked(sandbox, monkeypatch):
    await sandbox.grant()
    async with create_second_operator(sandbox) as operator:
        paused, resume = pause_next_write(monkeypatch, has_key_prefix(b"revoked_agents/"))
        task = asyncio.create_task(sandbox.operator.revoke_agent("bot", tenant="acme"))
        await paused.wait()
        token = await operator.issue_grant("acme", "bot", ["shop:read"])
        resume.set()
        await task
    assert await is_revoked_at(sandbox, "shop", token)


@pytest.mark.parametrize("is_first_write_aborted", [False, True])
async def test_the_first_apply_over_a_released_deployment_publishes_its_revocations(
    sandbox, monkeypatch, is_first_write_aborted
):
    log, control_partition = sandbox.log, Partition("control")
    for toolset in ("shop", "bank"):
        del log.topics[f"control.{toolset}"]
        log.append_records(control_partition, [(f"toolset_topics/{toolset}".encode(), None, ())])
    earlier_token = await sandbox.grant()
    offset = log.append_records(control_partition, [(b"revoked_agents/acme/bot", b"true", ())]).end_offset - 1
    later_token = await sandbox.grant()
    await sandbox.operator.revoke_grant(revoked_token := await sandbox.grant(), tenant="acme")
    write_records, errors = MemoryWriter.write_records, [UnavailableError("aborted")] * is_first_write_aborted

    async def abort_once(writer, records):
        if errors and Partition("control.shop") in records:
            raise errors.pop()
        return await write_records(writer, records)

    monkeypatch.setattr(MemoryWriter, "write_records", abort_once)
    await sandbox.apply_config()
    values = {record.key: record.value for record in await sandbox.read_records("control")}
    assert values[b"revoked_agents/acme/bot"] == b"%d" % offset
    tokens = earlier_token, later_token, revoked_token
    assert [await is_revoked_at(sandbox, "shop", token) for token in tokens] == [True, False, True]
