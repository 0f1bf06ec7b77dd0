"""Shadow mode, and following a chain."""

import asyncio

import pytest

from gateline.auditor import Selection
from gateline.auditor.exports import get_payload_keys
from gateline.auditor.follower import ChainCursor, ChainFollower
from gateline.auditor.report import CorruptRecordError
from gateline.auditor.selection import RecordMatcher
from gateline.auditor.topics import TenantTopics
from gateline.core.errors import UnavailableError
from tests.auditor.bank import RULES, build_payment, connect_auditor

STRICTER_RULES = RULES.replace("> 800", "> 20")


@pytest.fixture
def candidate(tmp_path):
    (tmp_path / "policy.rego").write_text(STRICTER_RULES)
    return tmp_path


async def get_next_difference(shadow_run):
    return await asyncio.wait_for(anext(shadow_run), 30)


def create_follower(sandbox, cursor=None):
    return ChainFollower(TenantTopics(sandbox.log, "acme"), RecordMatcher(Selection(), 0), cursor)


async def test_live_calls_are_reported_as_they_happen_and_are_not_affected(sandbox, candidate):
    await sandbox.call("pay", build_payment("earlier", 50))
    async with (await connect_auditor(sandbox)).shadow_policy(candidate) as shadow_run:
        for amount in (30, 40):
            await sandbox.call("pay", build_payment(f"same{amount}", 5))
            result = await sandbox.call("pay", build_payment(f"live{amount}", amount))
            difference = await get_next_difference(shadow_run)
            assert result.ok
            assert (difference.call, difference.arguments["amount"]) == (result.id, amount)
            assert (difference.recorded, difference.replayed, difference.direction) == (
                "ALLOW",
                "DENY",
                "stricter",
            )
    report = shadow_run.build_report()
    assert (report.decisions, report.skipped, [group.count for group in report.differences]) == (4, {}, [2])


async def test_since_covers_earlier_calls_but_never_shows_erased_content(sandbox, candidate):
    await sandbox.call("pay", build_payment("old", 30))
    await sandbox.advance("30m")
    erased, kept = [await sandbox.call("pay", build_payment(name, 40)) for name in ("erased", "kept")]
    auditor = await connect_auditor(sandbox)
    await auditor.erase(sandbox.operator, calls=erased.id)
    async with auditor.shadow_policy(candidate, since="10m") as shadow_run:
        assert (await get_next_difference(shadow_run)).call == kept.id
    assert shadow_run.build_report() == await auditor.replay(candidate, since="10m")
    assert (shadow_run.build_report().decisions, shadow_run.build_report().complete) == (1, True)


@pytest.mark.parametrize("is_denied_after_approval", [False, True])
async def test_call_parked_before_the_run_is_evaluated_when_approved(
    sandbox, tmp_path, is_denied_after_approval
):
    parked = await sandbox.call("pay", build_payment("A", 500))
    if is_denied_after_approval:
        (sandbox.data_directory / "policy" / "policy.rego").write_text(STRICTER_RULES)
        await sandbox.apply_config()
    await sandbox.advance("10m")
    (tmp_path / "policy.rego").write_text('package gateline\n\ndecision := {"effect": "ALLOW"}\n')
    async with (await connect_auditor(sandbox)).shadow_policy(tmp_path) as shadow_run:
        for approver in ("alice", "bob"):
            await sandbox.approve(parked, approver)
        difference = await get_next_difference(shadow_run)
    assert (difference.call, difference.arguments["amount"]) == (parked.id, 500)
    assert (difference.recorded == "DENY") == is_denied_after_approval


async def test_follower_discards_old_payloads_and_finds_them_again_on_demand(sandbox):
    async with create_follower(sandbox) as follower:
        keys_by_round = []
        for number in range(3):
            await sandbox.call("pay", build_payment(f"invoice{number}", 5))
            await sandbox.advance("2m")
            keys = [
                key
                for entry in await follower.read_batch()
                for key in get_payload_keys(entry.record).values()
            ]
            await follower.load_payloads(keys)
            assert keys and all(map(follower.payload_store.get_payload, keys))
            keys_by_round.append(keys)
        assert not any(map(follower.payload_store.has_key, keys_by_round[0]))
        await follower.load_payloads(keys_by_round[0])
        assert all(map(follower.payload_store.get_payload, keys_by_round[0]))


async def test_follower_resumes_at_a_cursor_survives_an_outage_and_detects_a_broken_link(
    sandbox, monkeypatch
):
    await sandbox.wait_until_idle()
    async with create_follower(sandbox, ChainCursor(0)) as follower:
        first, second, *_ = await follower.read_batch()
    monkeypatch.setattr("gateline.auditor.follower._RETRY_DELAY", 0)
    async with create_follower(sandbox, first.cursor) as follower:

        async def fail_once(timeout):
            monkeypatch.undo()
            raise UnavailableError("the broker is down")

        monkeypatch.setattr(follower._chain_reader, "poll_records", fail_once)
        assert (await follower.read_batch())[0] == second
    async with create_follower(sandbox, ChainCursor(second.cursor.offset, first.cursor.head)) as follower:
        with pytest.raises(CorruptRecordError, match="breaks at record 2"):
            await follower.read_batch()
