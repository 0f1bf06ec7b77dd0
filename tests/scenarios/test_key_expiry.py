"""A key with `idempotency_key_ttl` runs once in each generation."""

import asyncio

import pytest

from gateline import CALLER, Call, SideEffect, ToolRefusal, ToolRegistry, tool
from gateline.auditor import Auditor
from gateline.client.operator.data_loss import DataLossError
from gateline.testing import Sandbox
from gateline.tools import RegistryToolset, ToolDefinitionError
from tests.auditor.bank import connect_auditor, export_lines, parse_records, relink_records, verify_lines

POLICY = """package gateline

default decision := {"effect": "ALLOW"}

decision := {"effect": "DENY"} if input.action.arguments.text == "denied"

decision := {"effect": "REQUIRE_APPROVAL"} if input.action.arguments.text == "parked"
"""


def create_registry(keys, ttl="24h", idempotency_key=("user",)):
    @tool(capability="remind", side_effect="WRITE", idempotency_key=idempotency_key, idempotency_key_ttl=ttl)
    async def remind(user: str, call: Call, text: str = "") -> int:
        """Send a reminder."""
        if text == "refused":
            raise ToolRefusal("no")
        keys.append(call.idempotency_key)
        if text == "lost":
            raise ConnectionError
        return len(keys)

    return ToolRegistry([remind])


@pytest.fixture
def keys():
    return []


@pytest.fixture
async def sandbox(keys):
    async with Sandbox(create_registry(keys), POLICY) as sandbox:
        yield sandbox
        await sandbox.wait_until_idle()
        await sandbox.chain()
        assert (await (await sandbox.get_client(Auditor, "auditor")).verify()).findings == []


async def send_reminder(sandbox, text="", **options):
    return await sandbox.call("remind", {"user": "ann", "text": text}, **options)


def get_output(result):
    return result.output.unwrap_untrusted(), result.replayed


async def test_a_key_replays_until_its_ttl_and_then_runs_once_as_its_next_generation(sandbox, keys):
    for count in (1, 2, 3):
        results = await asyncio.gather(*(send_reminder(sandbox) for _ in range(3)))
        assert sorted(map(get_output, results)) == [(count, False), (count, True), (count, True)]
        await sandbox.advance("23h")
        assert get_output(await send_reminder(sandbox)) == (count, True)
        await sandbox.advance("1h")
    starts = [event for event in await sandbox.read_journal() if event["type"] == "started"]
    assert [start.get("key_reuse", {}).get("generation", 0) for start in starts] == [0, 1, 2]
    assert [start["key"] for start in starts] == keys
    assert len(set(keys)) == 3


async def test_retry_of_replays_the_generation_of_the_call_that_it_names(sandbox, keys):
    first, first_retry = await send_reminder(sandbox), await send_reminder(sandbox)
    await sandbox.advance("25h")
    assert get_output(await send_reminder(sandbox, retry_of=first.id)) == (1, True)
    second = await send_reminder(sandbox)
    await sandbox.advance("25h")
    await send_reminder(sandbox, "other arguments")
    for earlier, output in ((first, 1), (first_retry, 1), (second, 2)):
        assert get_output(await send_reminder(sandbox, retry_of=earlier.id)) == (output, True)
    assert len(keys) == 3


@pytest.mark.parametrize("text", ["denied", "refused"])
async def test_a_reuse_that_is_not_done_leaves_its_generation_to_the_next_call(sandbox, text):
    await send_reminder(sandbox)
    await sandbox.advance("25h")
    assert not (await send_reminder(sandbox, text)).ok
    result = await send_reminder(sandbox)
    assert (await sandbox.read_journal(result.id))[0]["key_reuse"]["generation"] == 1


async def test_a_parked_reuse_runs_as_its_generation(sandbox, keys):
    await send_reminder(sandbox)
    await sandbox.advance("25h")
    parked = await send_reminder(sandbox, "parked")
    await sandbox.approve(parked)
    assert get_output(await sandbox.wait(parked, 30)) == (2, False)
    assert get_output(await send_reminder(sandbox, "parked")) == (2, True)


async def test_the_ttl_of_an_unknown_outcome_begins_when_it_is_resolved_as_done(sandbox, keys):
    unknown = await send_reminder(sandbox, "lost")
    await sandbox.advance("48h")
    assert (await send_reminder(sandbox, "lost")).status == "UNKNOWN"
    await (await sandbox.approver()).resolve(unknown.approval_id, done=True)
    assert (await send_reminder(sandbox, "lost")).replayed
    await sandbox.advance("24h")
    assert get_output(await send_reminder(sandbox)) == (2, False)


async def test_a_result_that_never_reached_the_model_is_replayed_after_the_ttl(keys):
    async with Sandbox(create_registry(keys, idempotency_key=CALLER), POLICY) as sandbox:
        options = {"idempotency_key": "k", "deduplicate": True}
        await send_reminder(sandbox, **options)
        await sandbox.advance("25h")
        for _ in range(2):
            replay = await send_reminder(sandbox, **options)
            assert get_output(replay) == (1, True)
        await (await sandbox.gateway()).acknowledge(replay)
        assert get_output(await send_reminder(sandbox, **options)) == (2, False)


async def test_a_key_that_joined_another_key_expires_with_it(keys):
    async with Sandbox(create_registry(keys, idempotency_key=CALLER), POLICY) as sandbox:
        for count in (1, 2, 3):
            first = await send_reminder(sandbox, idempotency_key="a", deduplicate=True)
            await send_reminder(sandbox, idempotency_key="b", deduplicate=True)
            await (await sandbox.gateway()).acknowledge(first)
            retry = await send_reminder(sandbox, idempotency_key="b", deduplicate=True)
            assert get_output(retry) == (count, True)
            await sandbox.advance("25h")


@pytest.mark.parametrize(
    "forge",
    [
        lambda start: start["key_reuse"].update(ttl=48 * 3_600_000),
        lambda start: start["key_reuse"].update(generation=2),
        lambda start: start.update(key=start.pop("key_reuse")["first_key"]),
    ],
    ids=["before the ttl", "another generation", "the same generation"],
)
async def test_verification_finds_a_reuse_that_the_ttl_does_not_allow(sandbox, tmp_path, forge):
    await send_reminder(sandbox)
    await sandbox.advance("25h")
    second = await send_reminder(sandbox)
    await sandbox.chain()
    records = parse_records(await export_lines(await connect_auditor(sandbox)))
    forge(next(record for record in records if "key_reuse" in record))
    findings = verify_lines(relink_records(records), tmp_path).findings
    assert [(finding.fault, finding.call) for finding in findings] == [("started again", second.id)]


@pytest.mark.parametrize(
    ("before", "after", "is_refused"),
    [(None, "24h", True), ("24h", "1h", True), ("24h", "48h", False), ("24h", None, False)],
)
async def test_apply_refuses_an_edit_that_makes_stored_keys_expire_sooner(keys, before, after, is_refused):
    async with Sandbox(create_registry(keys, before), POLICY) as sandbox:
        await send_reminder(sandbox)
        await sandbox.advance("25h")
        await send_reminder(sandbox)
        sandbox.toolsets["desk"] = RegistryToolset(create_registry(keys, after))
        if is_refused:
            with pytest.raises(DataLossError, match="idempotency_key_ttl"):
                await sandbox.apply_config()
        else:
            await sandbox.apply_config()
            await sandbox.advance("25h")
            assert get_output(await send_reminder(sandbox)) == (2, True)


@pytest.mark.parametrize(
    ("side_effect", "ttl", "message"),
    [(SideEffect.READ, "1h", "has no idempotency key"), (SideEffect.PROPOSE, "soon", "is not a duration")],
)
def test_an_invalid_ttl_is_refused_by_name(side_effect, ttl, message):
    with pytest.raises(ToolDefinitionError, match=f"idempotency_key_ttl.*{message}"):
        tool(capability="a", side_effect=side_effect, idempotency_key_ttl=ttl, name="a")(lambda: None)
