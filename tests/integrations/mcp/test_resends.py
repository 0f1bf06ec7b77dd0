"""What an identical call gets after an error, after a long time, on another replica and after an upgrade."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from gateline import Result, Status
from gateline.integrations.mcp.legacy_keys import LegacyKeyStore, mark_if_stale
from gateline.stages.idempotency import keys
from gateline.testing import Sandbox
from tests.deployment import ALLOW_ALL
from tests.integrations.mcp.test_server import (
    APPROVAL_CONTEXT,
    ARGUMENTS_A,
    connect_client,
    decide_parked_call,
)
from tests.mcp_support.servers import (
    UPSTREAM_COMMAND,
    create_pinned_toolset,
    get_output,
    get_result_fields,
    get_text,
)

ARGUMENTS_B = {"text": "B"}
# From the first release: agent "bot" of tenant "acme" calls write_file(text="A", config=5.0) with CAREFUL.
LEGACY_CALL_DIGEST = "3955cc45b94353fae3b6f3e3823c141c52ec75384471c92aa2036b9708ffcb5f"


async def test_an_approved_write_replays_on_another_replica_and_is_then_a_new_call_on_both(
    sandbox, file_tools
):
    async with (
        connect_client(sandbox, context=APPROVAL_CONTEXT) as first,
        connect_client(sandbox, context=APPROVAL_CONTEXT) as second,
    ):
        await decide_parked_call(sandbox, await first.call_tool("write_file", ARGUMENTS_A))
        replay = await second.call_tool("write_file", ARGUMENTS_A)
        repeat = await first.call_tool("write_file", ARGUMENTS_A)
    assert not replay.is_error and get_output(replay) == {"writes": 1}
    assert "Nothing ran now" in get_text(replay)
    assert (get_result_fields(repeat)["status"], file_tools.written) == ("APPROVAL_REQUIRED", ["A"])


@pytest.mark.parametrize("fenced", [True, False])
async def test_a_resend_days_after_the_run_is_an_error_and_the_next_call_is_new(sandbox, file_tools, fenced):
    async with connect_client(sandbox, context=APPROVAL_CONTEXT) as client:
        for arguments in (ARGUMENTS_A, ARGUMENTS_B):
            await decide_parked_call(sandbox, await client.call_tool("write_file", arguments))
    await sandbox.advance("72h")
    async with connect_client(sandbox, context=APPROVAL_CONTEXT, fenced=fenced) as client:
        stale = await client.call_tool("write_file", ARGUMENTS_A)
        assert stale.is_error and file_tools.written == ["A", "B"]
        assert "ended at" in get_text(stale) and "Nothing ran now" in get_text(stale)
        await decide_parked_call(sandbox, await client.call_tool("write_file", ARGUMENTS_A))
    assert file_tools.written == ["A", "B", "A"]


async def test_resending_a_write_that_failed_needs_an_approver_who_sees_the_error(tmp_path):
    toolset = await create_pinned_toolset({"command": UPSTREAM_COMMAND}, tmp_path)
    async with Sandbox({"up": toolset}, ALLOW_ALL) as sandbox, connect_client(sandbox) as client:
        approver = await sandbox.approver()
        failed = await client.call_tool("test_error_handling", ARGUMENTS_A)
        assert "the disk is full" in get_text(failed) and not await approver.pending()
        assert (
            get_result_fields(await client.call_tool("test_error_handling", ARGUMENTS_B))["code"]
            == "tool_failed"
        )
        parked = await client.call_tool("test_error_handling", ARGUMENTS_A)
        assert get_result_fields(parked)["status"] == "APPROVAL_REQUIRED"
        (request,) = await approver.pending()
        assert "the disk is full" in str(request.to_json())
        assert len((tmp_path / "calls").read_text().split()) == 2
        await decide_parked_call(sandbox, parked)
        assert len((tmp_path / "calls").read_text().split()) == 3


@pytest.mark.parametrize("option", ["idempotent", "errors_have_no_effect"])
async def test_resending_a_write_that_failed_runs_it_if_its_table_allows_that(tmp_path, option):
    toolset = await create_pinned_toolset(
        {"command": UPSTREAM_COMMAND}, tmp_path, test_error_handling={option: True}
    )
    async with Sandbox({"up": toolset}, ALLOW_ALL) as sandbox, connect_client(sandbox) as client:
        for _ in range(2):
            assert "the disk is full" in get_text(await client.call_tool("test_error_handling", ARGUMENTS_A))
    assert len((tmp_path / "calls").read_text().split()) == 2


def remove_owner(entry):
    return msgspec.structs.replace(entry, owner=None, context=None)


@pytest.mark.parametrize("is_approved_before_upgrade", [True, False])
async def test_a_call_that_the_first_release_left_unanswered_runs_once(
    sandbox, file_tools, tmp_path, is_approved_before_upgrade
):
    file, arguments, grant = (
        tmp_path / "unanswered.sqlite",
        ARGUMENTS_A | {"config": 5},
        await sandbox.grant(agent="bot"),
    )
    with closing(sqlite3.connect(file, autocommit=True)) as database:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("CREATE TABLE owed (call BLOB PRIMARY KEY, key TEXT, asks INT) WITHOUT ROWID")
        database.execute("INSERT INTO owed VALUES (?, 'old-key', 1)", [bytes.fromhex(LEGACY_CALL_DIGEST)])
    with pytest.MonkeyPatch.context() as patch:  # The first release stored keys without their owner.
        describe_holder = keys._describe_holder
        patch.setattr(keys, "_describe_holder", lambda call: remove_owner(describe_holder(call)))
        parked = await sandbox.call(
            "write_file", arguments, grant=grant, context=APPROVAL_CONTEXT, idempotency_key="old-key"
        )

    async def approve_call():
        await (await sandbox.approver()).approve(parked.approval_id)
        await sandbox.wait_until_idle()

    if is_approved_before_upgrade:
        await approve_call()
    async with (
        connect_client(sandbox, grant, context=APPROVAL_CONTEXT, legacy_keys=LegacyKeyStore(file)) as first,
        connect_client(sandbox, grant, context=APPROVAL_CONTEXT, legacy_keys=LegacyKeyStore(file)) as second,
    ):
        if not is_approved_before_upgrade:
            assert (
                get_result_fields(await first.call_tool("write_file", arguments))["status"]
                == "APPROVAL_REQUIRED"
            )
            assert len(await (await sandbox.approver()).pending()) == 1
            await approve_call()
        replay = await first.call_tool("write_file", arguments)
        repeat = await second.call_tool("write_file", arguments)
    assert (get_result_fields(replay)["status"], get_result_fields(replay)["replayed"]) == ("OK", True)
    assert (get_result_fields(repeat)["status"], file_tools.written) == ("APPROVAL_REQUIRED", ["A"])


def test_a_replay_under_a_legacy_key_is_stale_unless_it_is_known_to_be_recent():
    end_times = [datetime.now(UTC), datetime.now(UTC) - timedelta(days=3), None]
    replays = [Result("id", Status.OK, replayed=True, finished_at=end_time) for end_time in end_times]
    assert [mark_if_stale(replay).is_stale for replay in replays] == [False, True, True]


def test_no_legacy_file_is_created(tmp_path):
    assert LegacyKeyStore(tmp_path / "unanswered.sqlite").find_key([]) is None
    assert not any(tmp_path.iterdir())
