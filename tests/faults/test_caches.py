"""A state cache is used only if it matches a prefix of its changelog topic."""

from contextlib import closing, suppress
from types import SimpleNamespace

import pytest

from gateline import SideEffect, ToolRegistry, tool
from gateline.core.errors import UnavailableError
from gateline.stream.admin import TopicSpec
from gateline.stream.log import Partition
from gateline.stream.memory import MemoryLog
from gateline.stream.position import Position
from gateline.stream.state import StateStore
from gateline.testing import Sandbox
from tests.deployment import ALLOW_ALL

CHANGELOG = Partition("state")


class ReadCountingLog(MemoryLog):
    def __init__(self):
        super().__init__()
        self.records_read, self.fail_after = 0, None

    async def open_reader(self, partition, offset=None):
        reader = await super().open_reader(partition, offset)

        async def read_records(timeout):
            if self.fail_after is not None and self.records_read >= self.fail_after:
                self.fail_after = None
                raise UnavailableError("the connection was lost")
            records = await reader.poll_records(timeout)
            self.records_read += len(records)
            return records

        return SimpleNamespace(
            poll_records=read_records, get_position=reader.get_position, aclose=reader.aclose
        )


async def create_log():
    await (log := ReadCountingLog()).ensure_topics([TopicSpec("state", 1, {})])
    return log


async def commit_keys(log, cache, keys, lineage="ours", batch_size=1):
    """Commit `keys` in transactions of `batch_size`, as a stage does."""
    writer = await log.open_writer("stage")
    with closing(StateStore(log, CHANGELOG, cache)) as state:
        await state.restore_from_changelog()
        for start in range(0, len(keys), batch_size):
            for key in keys[start : start + batch_size]:
                state.put_value(key, True)
            position = Position(1, start, 0, log.get_time_ms(), sender_sequences={lineage + keys[start]: 1})
            state.commit_changes(
                (await writer.write_records({CHANGELOG: state.prepare_commit(position)}))[
                    CHANGELOG
                ].end_offset
            )


async def restore_keys(log, cache):
    log.records_read = 0
    with closing(StateStore(log, CHANGELOG, cache)) as state:
        await state.restore_from_changelog()
        return set(state.list_keys("key/"))


def make_keys(prefix, count):
    return [f"key/{prefix}{number}" for number in range(count)]


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache.db"


async def test_a_warm_cache_reads_only_the_tail(cache):
    await commit_keys(log := await create_log(), cache, make_keys("old", 1000))
    await commit_keys(log, None, make_keys("new", 5))
    assert await restore_keys(log, cache) == {*make_keys("old", 1000), *make_keys("new", 5)}
    assert log.records_read <= 12


async def test_a_cache_older_than_tombstone_retention_is_discarded(cache):
    await commit_keys(log := await create_log(), cache, make_keys("old", 100))
    log.advance_clock(8 * 86_400_000)
    assert await restore_keys(log, cache) == set(make_keys("old", 100))
    assert log.records_read == 200


@pytest.mark.parametrize("corrupt", [lambda b: b"", lambda b: b"junk" * 999, lambda b: b[: len(b) // 2]])
async def test_a_cache_that_cannot_be_opened_is_discarded(cache, corrupt):
    await commit_keys(log := await create_log(), cache, make_keys("old", 1000))
    cache.write_bytes(corrupt(cache.read_bytes()))
    assert await restore_keys(log, cache) == set(make_keys("old", 1000))


@pytest.mark.parametrize("count", [1, 10, 50])
@pytest.mark.parametrize("batch_size", [1, 2, 3, 4])
async def test_another_deployments_cache_is_discarded(cache, count, batch_size):
    await commit_keys(await create_log(), cache, make_keys("foreign", 10), "theirs")
    await commit_keys(log := await create_log(), None, make_keys("own", count), batch_size=batch_size)
    assert await restore_keys(log, cache) == set(make_keys("own", count))


@pytest.mark.parametrize("batch_size", [1, 2, 3, 4, 5])
async def test_a_failed_restore_does_not_make_a_foreign_cache_trusted(cache, batch_size):
    await commit_keys(await create_log(), cache, make_keys("foreign", 10), "theirs")
    await commit_keys(log := await create_log(), None, make_keys("own", 1500), batch_size=batch_size)
    log.fail_after = 1
    with suppress(UnavailableError):
        await restore_keys(log, cache)
    assert await restore_keys(log, cache) == set(make_keys("own", 1500))


@pytest.mark.parametrize("batch_size", [1, 2, 3, 4, 5])
async def test_a_cache_that_is_ahead_of_a_restored_backup_is_discarded(cache, batch_size):
    await commit_keys(log := await create_log(), cache, make_keys("kept", 5))
    backup = list(log.get_partition(CHANGELOG).records)
    await commit_keys(log, cache, make_keys("lost", 10))
    log.get_partition(CHANGELOG).records[:] = backup
    await commit_keys(log, None, make_keys("since", 60), batch_size=batch_size)
    assert await restore_keys(log, cache) == {*make_keys("kept", 5), *make_keys("since", 60)}


async def test_another_partitions_cache_is_discarded_although_its_position_is_equal(tmp_path):
    await (log := MemoryLog()).ensure_topics([TopicSpec("state", 2, {})])
    for number in range(2):
        with closing(
            StateStore(log, changelog := Partition("state", number), tmp_path / f"{number}.db")
        ) as state:
            await state.restore_from_changelog()
            state.put_value(f"key/{number}", True)
            records = {changelog: state.prepare_commit(Position(1, 7, 0, 0))}
            state.commit_changes(
                (await (await log.open_writer()).write_records(records))[changelog].end_offset
            )
    assert await restore_keys(log, tmp_path / "1.db") == {"key/0"}


async def test_a_corrupt_page_that_is_read_later_does_not_stop_the_stage(tmp_path):
    paid = []

    @tool(capability="send_payment", side_effect=SideEffect.WRITE, idempotency_key=["order"])
    async def send_payment(order: int) -> str:
        """Pay."""
        paid.append(order)
        return "x" * 20_000

    async with Sandbox(
        ToolRegistry([send_payment]), ALLOW_ALL, settings={"policy": {"timeout": 60}}
    ) as sandbox:
        await sandbox.stop_replicas()
        await sandbox.start_replica(cache=tmp_path)
        assert (await sandbox.call("send_payment", {"order": 1})).ok
        await sandbox.wait_until_idle()
        await sandbox.stop_replicas()
        # SQLite stores a long value in overflow pages, each of which starts with the next page's number.
        content = bytearray((file := tmp_path / "idempotency.0.db").read_bytes())
        page = next(
            offset
            for offset in range(0, len(content), 4096)
            if content[offset + 4 : offset + 4096] == b"x" * 4092
        )
        content[page : page + 4] = b"\xff" * 4
        file.write_bytes(content)
        await sandbox.start_replica(cache=tmp_path)
        retry = await sandbox.call("send_payment", {"order": 1}, timeout=90)
        assert (retry.status, retry.replayed, paid) == ("OK", True, [1])
