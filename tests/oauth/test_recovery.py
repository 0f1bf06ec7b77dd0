"""Upstream connections are backed up, and one that ended after the backup does not return."""

import pytest

from tests.backup.deployments import back_up_sandbox, recover_sandbox, restore_sandbox, write_export
from tests.oauth.support import SignedInPerson
from tests.oauth.test_removal import disconnect_person, erase_person, list_stored_kinds, revoke_person


@pytest.mark.parametrize("end_connection", [disconnect_person, revoke_person, erase_person])
async def test_only_the_connection_that_was_not_ended_survives_a_recovery(sandbox, tmp_path, end_connection):
    ann, _ = [
        await (await SignedInPerson.sign_in(sandbox, name)).connect_upstream() for name in ("ann", "bob")
    ]
    await back_up_sandbox(sandbox, tmp_path / "backup")
    await end_connection(sandbox, ann)
    await sandbox.wait_until_idle()
    export = await write_export(sandbox, tmp_path / "export")
    await restore_sandbox(sandbox, tmp_path / "backup", delay_ms=1000)
    assert await list_stored_kinds(sandbox) == ["connection"] * 2
    await recover_sandbox(sandbox, export)

    assert await list_stored_kinds(sandbox) == ["connection"]
    assert await (await SignedInPerson.sign_in(sandbox, "bob")).fetch_account() == "bob@shop"
