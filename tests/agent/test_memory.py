from datetime import UTC, datetime, timedelta

import pytest

from gateline import Code, ConfigError
from gateline.agent import Agent, Memory, ScriptedModel, ToolCall, memory_tools
from gateline.auditor import erase
from gateline.stream.log import Partition
from gateline.stream.memory import InMemoryPartition
from gateline.testing import Sandbox
from tests.deployment import ALLOW_ALL

JANUARY, FEBRUARY, MARCH = (datetime(2024, month, 1, tzinfo=UTC) for month in (1, 2, 3))


@pytest.fixture
async def sandbox():
    async with Sandbox(memory_tools, ALLOW_ALL, now=MARCH) as sandbox:
        yield sandbox


@pytest.fixture
async def memory(sandbox):
    async with Memory.of(await sandbox.gateway()) as open_memory:
        yield open_memory


def unwrap_texts(facts):
    return [fact.text.unwrap_untrusted() for fact in facts if fact]


async def test_a_correction_never_changes_what_was_known_earlier(sandbox, memory):
    initial_time = sandbox.now
    await memory.remember("revenue was 10", key="revenue", valid_from=JANUARY)
    earlier_time = sandbox.now
    await memory.remember("revenue was 7", key="revenue", valid_from=FEBRUARY)
    for as_of, valid_at, expected in [
        (initial_time, FEBRUARY, []),
        (earlier_time, FEBRUARY, ["revenue was 10"]),
        (sandbox.now, FEBRUARY, ["revenue was 7"]),
        (sandbox.now, FEBRUARY - timedelta(seconds=1), ["revenue was 10"]),
        (sandbox.now, JANUARY - timedelta(seconds=1), []),
    ]:
        assert unwrap_texts([await memory.get("revenue", as_of=as_of, valid_at=valid_at)]) == expected
        assert unwrap_texts(await memory.search("revenues", as_of=as_of, valid_at=valid_at)) == expected


async def test_a_fact_ends_with_its_period_or_its_retraction(sandbox, memory):
    await memory.remember("desk closed", key="desk", valid_from=JANUARY, valid_to=FEBRUARY)
    await memory.remember("limit is 5", key="limit")
    earlier_time = sandbox.now
    await memory.retract("limit")
    assert await memory.search("desk limit", as_of=sandbox.now) == []
    assert unwrap_texts(await memory.search("desk limit", as_of=earlier_time)) == ["limit is 5"]


async def test_later_facts_do_not_reorder_an_earlier_search(sandbox, memory):
    for text in ("oil price rose", "gold fell", "oil fell", "oil and gold", "wheat"):
        await memory.remember(text)
    earlier_time = sandbox.now
    first_results = await memory.search("oil gold", as_of=earlier_time)
    assert unwrap_texts(first_results) == ["oil and gold", "gold fell", "oil fell", "oil price rose"]
    for number in range(20):
        await memory.remember(f"gold {number}")
    assert await memory.search("oil gold", as_of=earlier_time) == first_results


@pytest.mark.parametrize(
    "query", ['"', "", "NEAR(a b) OR *", "scope : 0", "'; DROP TABLE facts; --", "\0\ud800"]
)
async def test_query_syntax_is_treated_as_plain_words(sandbox, memory, query):
    await memory.remember("plain truth")
    assert await memory.search(query, as_of=sandbox.now) == []


async def test_bad_input_is_refused_and_writes_nothing(sandbox, memory):
    for coroutine in (
        memory.search("x", as_of=None),
        memory.search("x", as_of=MARCH, mode="simulated"),
        memory.get("x", as_of=MARCH.replace(tzinfo=None)),
        memory.remember("x", valid_from="2024-01-01"),
        memory.remember("x", valid_to=JANUARY),
        memory.remember("x" * 70_000),
        memory.remember("\ud800"),
    ):
        with pytest.raises(ConfigError):
            await coroutine
    assert await sandbox.read_records("memory.acme") == []


async def test_an_invalid_record_on_the_topic_is_skipped(sandbox, memory):
    sandbox.log.append_records(Partition("memory.acme"), [(b"a", b"not json", ()), (b"b", b"[]", ())])
    assert unwrap_texts([await memory.remember("fine")]) == ["fine"]


async def test_a_model_remembers_and_recalls_through_the_gates(sandbox, memory):
    script = [ToolCall("remember", {"text": "likes tea"}), ToolCall("recall", {"query": "tea"}), "Tea."]
    model, gateway = ScriptedModel(script), await sandbox.gateway()
    await Agent(model).run(
        gateway, "Note it.", grant=await sandbox.grant(), as_of="now", context={"subject": "ann"}
    )
    assert "likes tea" in model.requests[-1].messages[-1].text.partition("<untrusted")[2]
    (fact,) = await memory.search("tea", as_of=sandbox.now)
    assert (fact.author, fact.subject) == ("bot", "ann")
    assert "tea" not in repr(fact)
    read_grant = await sandbox.grant(["memory:read"])
    refused = await sandbox.call("remember", {"text": "x"}, grant=read_grant, idempotency_key="k")
    assert refused.code is Code.CAPABILITY_MISSING


async def test_recall_is_limited_to_the_calls_tenant_subject_time_and_mode(sandbox, memory):
    await memory.remember("tea is served")
    await memory.remember("tea for ann", subject="ann")
    await sandbox.call("remember", {"text": "tea in a simulation"}, mode="simulation", idempotency_key="k")

    async def get_recalled_texts(tenant="acme", **options):
        gateway, grant = await sandbox.gateway(tenant), await sandbox.grant(tenant=tenant)
        result = await gateway.call("recall", {"query": "tea"}, grant=grant, **options)
        return [fact["text"] for fact in result.output.unwrap_untrusted()]

    assert await get_recalled_texts(context={"subject": "ben"}) == ["tea is served"]
    assert await get_recalled_texts(context={"subject": "ann"}) == ["tea for ann", "tea is served"]
    assert await get_recalled_texts(mode="simulation") == ["tea in a simulation", "tea is served"]
    assert await get_recalled_texts(as_of=FEBRUARY) == await get_recalled_texts("globex") == []


@pytest.mark.parametrize("while_open", [True, False])
async def test_erased_text_is_removed_from_the_cache_and_its_index(sandbox, tmp_path, while_open):
    def read_cache_bytes():
        return b"".join(file.read_bytes() for file in tmp_path.iterdir())

    gateway = await sandbox.gateway()
    async with Memory.of(gateway, cache=tmp_path) as memory:
        await memory.remember("Zanzibar quokka " * 500, key="xylophone", subject="annabel")
        for number in range(20):
            await memory.remember(f"kept {number}")
        assert b"zanzibar" in read_cache_bytes() and b"Zanzibar" in read_cache_bytes()
        if while_open:
            await erase(sandbox.operator, "acme", subject="annabel")
            assert await memory.search("quokka", as_of=sandbox.now) == []
            assert b"quokka" not in read_cache_bytes()
    if not while_open:
        await erase(sandbox.operator, "acme", subject="annabel")
    async with Memory.of(gateway, cache=tmp_path) as memory:
        assert len(await memory.search("kept quokka", as_of=sandbox.now, limit=100)) == 20
    assert not any(word in read_cache_bytes() for word in (b"anzibar", b"quokka", b"xylophone", b"annabel"))


@pytest.mark.parametrize("fault", ["missed tombstone", "new topic", "damaged file"])
async def test_a_stale_or_corrupt_cache_is_rebuilt(sandbox, tmp_path, fault):
    gateway, partitions = await sandbox.gateway(), sandbox.log.topics["memory.acme"]
    async with Memory.of(gateway, cache=tmp_path) as memory:
        await memory.remember("stale fact")
        with pytest.raises(ConfigError, match="in use"):
            await Memory.of(gateway, cache=tmp_path).__aenter__()
    if fault == "new topic":
        partitions[0] = InMemoryPartition()
    else:
        partitions[0].records[0].is_marker = True  # Simulates compaction of the record and its tombstone.
    if fault == "missed tombstone":
        await sandbox.advance("15d")
    if fault == "damaged file":
        (tmp_path / "memory.acme.sqlite").write_bytes(b"rubbish" * 1000)
    async with Memory.of(gateway) as uncached_memory:
        await uncached_memory.remember("fresh fact")
    async with Memory.of(gateway, cache=tmp_path) as memory:
        assert unwrap_texts(await memory.search("fact", as_of=sandbox.now)) == ["fresh fact"]
