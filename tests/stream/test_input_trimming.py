from gateline.core.errors import UnavailableError
from gateline.stream.log import Partition
from gateline.testing import Sandbox
from tests.auditor.bank import RULES, Bank


async def get_retained_proposal_ids(sandbox):
    return [record.key.decode().removesuffix("/") for record in await sandbox.read_records("proposals")]


async def test_processed_input_is_kept_for_four_hours_whatever_its_timestamps_and_across_restarts():
    async with Sandbox(Bank().registry, RULES) as sandbox:
        first = await sandbox.call("look_up")
        await sandbox.advance("2h")
        second = await sandbox.call("look_up")
        for record in sandbox.log.get_partition(Partition("proposals")).records:
            record.timestamp = 0
        await sandbox.advance("2m")
        assert await get_retained_proposal_ids(sandbox) == [first.id, second.id]
        await sandbox.stop_replicas()
        await sandbox.start_replica()
        await sandbox.advance("130m")
        assert await get_retained_proposal_ids(sandbox) == [second.id]
        await sandbox.advance("2h")
        assert await get_retained_proposal_ids(sandbox) == []


async def test_a_failed_trim_is_retried_although_no_more_input_arrives(monkeypatch):
    async def fail_trim(partition, before):
        raise UnavailableError("the broker is down")

    async with Sandbox(Bank().registry, RULES) as sandbox:
        call = await sandbox.call("look_up")
        await sandbox.advance("2m")
        with monkeypatch.context() as patch:
            patch.setattr(sandbox.log, "delete_records", fail_trim)
            await sandbox.advance("5h")
        assert await get_retained_proposal_ids(sandbox) == [call.id]
        await sandbox.advance("2m")
        assert await get_retained_proposal_ids(sandbox) == []
