"""What operators and approvers are told, and what their repeated records do."""

import pytest

from gateline.auditor.journal import compare_with_journal
from gateline.cli.output import print_changes
from gateline.client.approver import VerdictError
from gateline.core.chain import ChainHead
from gateline.core.differences import Difference, format_difference
from gateline.stream.log import Partition
from tests.scenarios.shop import ShopSandbox


async def test_a_repeated_operator_record_is_chained_once_even_after_a_restart():
    async with ShopSandbox() as sandbox:
        await sandbox.operator.suspend_tenant("acme")
        record = (await sandbox.read_records("journal"))[-1]
        await sandbox.operator.resume_tenant("acme")
        await sandbox.wait_until_idle()
        await sandbox.crash_replicas()
        sandbox.log.append_records(Partition("journal", record.partition), [(None, record.value, ())])
        await sandbox.operator.suspend_tenant("acme")
        await sandbox.start_replica()
        await sandbox.wait_until_idle()
        chain = await sandbox.read_records("audit.acme")
        assert sum(b'"tenant_suspended"' in record.value for record in chain) == 2
        assert await compare_with_journal(sandbox.operator, "acme", ChainHead()) is None


async def test_approving_a_request_whose_resource_has_changed_names_the_new_request():
    async with ShopSandbox() as sandbox:
        grant, approver = await sandbox.grant(on_behalf_of="ann"), await sandbox.approver()
        parked = await sandbox.call("refund_order", {"order_id": "BIG"}, grant=grant)
        sandbox.shop.orders["BIG"]["total"] += 1
        await sandbox.approve(parked)
        await sandbox.wait_until_idle()
        (new_request,) = await approver.pending()
        with pytest.raises(VerdictError, match=f"review request {new_request.id}"):
            await approver.approve(parked.approval_id)


def test_a_changed_description_is_printed_as_a_json_string_on_one_line(capsys):
    difference = Difference(subject="tool pay", key="description", old='"a"', new='"a\\nb\u202e"')
    print_changes([format_difference(difference)])
    assert capsys.readouterr().out == 'tool pay: description: "a" -> "a\\nb\\u202e"\n'
