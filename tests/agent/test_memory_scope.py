"""The scope of the facts that a model can recall, correct and retract."""

import secrets
import sqlite3
from contextlib import closing

import pytest

from gateline import Code
from gateline.agent import Memory, memory_tools
from gateline.testing import Sandbox
from tests.deployment import ALLOW_ALL


@pytest.fixture
async def sandbox():
    async with Sandbox(memory_tools, ALLOW_ALL) as sandbox:
        yield sandbox


async def call_on_behalf_of(sandbox, person, tool, context=None, **arguments):
    grant = await sandbox.grant(on_behalf_of=person)
    return await sandbox.call(
        tool, arguments, grant=grant, context=context, idempotency_key=secrets.token_hex()
    )


async def get_recalled_texts(sandbox, person, context=None):
    result = await call_on_behalf_of(sandbox, person, "recall", context, query="tea")
    return [fact["text"] for fact in result.output.unwrap_untrusted()]


@pytest.mark.parametrize("context", [None, {"subject": "order-7"}])
async def test_a_fact_stored_for_one_person_is_recalled_only_for_that_person(sandbox, context):
    await call_on_behalf_of(sandbox, "ann", "remember", context, text="ann likes tea")
    assert await get_recalled_texts(sandbox, "ann", context) == ["ann likes tea"]
    assert (
        await get_recalled_texts(sandbox, "ben", context)
        == await get_recalled_texts(sandbox, None, context)
        == []
    )
    assert await get_recalled_texts(sandbox, "ben", {**(context or {}), "memory_scope": "tenant"}) == []


async def test_facts_of_tenant_scope_of_no_person_and_of_the_harness_are_shared(sandbox):
    await call_on_behalf_of(sandbox, "ann", "remember", {"memory_scope": "tenant"}, text="tea 1")
    await call_on_behalf_of(sandbox, None, "remember", text="tea 2")
    async with Memory.of(await sandbox.gateway()) as memory:
        await memory.remember("tea 3")
    assert (
        await get_recalled_texts(sandbox, "ben")
        == await get_recalled_texts(sandbox, None)
        == ["tea 3", "tea 2", "tea 1"]
    )


async def test_a_correction_or_retraction_applies_only_to_its_person(sandbox):
    await call_on_behalf_of(sandbox, None, "remember", key="drink", text="black tea")
    await call_on_behalf_of(sandbox, "ann", "remember", key="drink", text="green tea")
    await call_on_behalf_of(sandbox, "ben", "retract", key="drink")
    recalled = [await get_recalled_texts(sandbox, person) for person in ("ann", "ben", "cy")]
    assert recalled == [["green tea"], [], ["black tea"]]


async def test_an_unknown_memory_scope_is_refused(sandbox):
    result = await call_on_behalf_of(sandbox, "ann", "remember", {"memory_scope": "Tenant"}, text="tea")
    assert (result.code, await get_recalled_texts(sandbox, "ann")) == (Code.TOOL_REFUSED, [])


async def test_the_harness_reaches_a_persons_facts_only_by_naming_the_person(sandbox):
    await call_on_behalf_of(sandbox, "ann", "remember", key="drink", text="green tea")
    async with Memory.of(await sandbox.gateway()) as memory:
        for person, count in [(None, 0), ("ben", 0), ("ann", 1)]:
            assert len(await memory.search("tea", as_of=sandbox.now, on_behalf_of=person)) == count
            assert bool(await memory.get("drink", as_of=sandbox.now, on_behalf_of=person)) == count
        await memory.remember("mint tea", key="drink", on_behalf_of="ann")
        assert (await get_recalled_texts(sandbox, "ann"), await get_recalled_texts(sandbox, "ben")) == (
            ["mint tea"],
            [],
        )
        await memory.retract("drink", on_behalf_of="ann")
    assert await get_recalled_texts(sandbox, "ann") == []


async def test_a_cache_file_with_an_earlier_schema_is_rebuilt(sandbox, tmp_path):
    gateway = await sandbox.gateway()
    async with Memory.of(gateway, cache=tmp_path) as memory:
        await memory.remember("tea 1")
    with closing(sqlite3.connect(tmp_path / "memory.acme.sqlite")) as database, database:
        database.execute("ALTER TABLE facts DROP COLUMN person")
        database.execute("UPDATE progress SET owner = ?", [gateway.credential.fingerprint])
    async with Memory.of(gateway, cache=tmp_path) as memory:
        await memory.remember("tea 2")
        assert len(await memory.search("tea", as_of=sandbox.now)) == 2
