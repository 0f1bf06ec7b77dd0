from gateline import Auditor


async def assert_chain_verifies(sandbox):
    await sandbox.wait_until_idle()
    await sandbox.chain()
    report = await (await sandbox.get_client(Auditor, "auditor")).verify()
    assert report.ok, report
