"""The commands on Kafka: to another prefix, to another cluster, and on the embedded broker."""

import json
import shutil
import signal
from dataclasses import replace

import pytest

from gateline import Code
from gateline.runtime.backup.archive import BackupDirectory
from gateline.runtime.backup.create import create_backup
from gateline.runtime.backup.recover import Recoverer
from gateline.runtime.backup.restore import Restorer
from tests.backup.deployments import reopen_clients, verify_chain, write_export
from tests.deployment import wait_until
from tests.project import Project, wait_until_sync
from tests.wire.bank import RULES

TOOLS = '''
from pathlib import Path

from gateline import SideEffect, ToolRegistry, tool


@tool(capability="bank:pay", side_effect=SideEffect.WRITE, idempotency_key=["invoice"])
def pay(invoice: str, amount: int = 1, memo: str = "") -> str:
    """Pay an invoice."""
    with (Path(__file__).parents[1] / "payments").open("a") as file:
        print(invoice, file=file)
    return memo


registry = ToolRegistry([pay])
'''
CONFIG = """
[tools]
bank = "tools:registry"

[policy]
path = "policy"

[tenants.acme]
approvers = ["alice"]
"""


def create_project(root, kafka=None, opa=None):
    files = {"gateline.toml": CONFIG, "tools.py": TOOLS, "policy/policy.rego": RULES}
    return Project.create_from_template(root, kafka, opa, files, write_template=lambda _: None)


def run_json_command(project, *arguments, check=True):
    return json.loads(project.run_command(*arguments, "--json", check=check).stdout)


def issue_grant(project):
    options = "--agent", "bot", "--capability", "bank:pay", "--ceiling", "WRITE"
    return project.run_command("grant", "issue", *options).stdout.strip()


def pay_invoice(project, grant, invoice, **arguments):
    arguments_text = json.dumps({"invoice": invoice, **arguments})
    return run_json_command(project, "call", "pay", arguments_text, "--grant", grant, check=False)


def export_chain(project, path):
    path.write_text(project.run_command("audit", "export").stdout)
    return path


@pytest.mark.long
async def test_a_backup_restores_to_another_prefix_with_working_logins(deploy, bank, tmp_path):
    async with deploy(bank.registry, policy=RULES, partitions=2) as deployment:

        async def pay(invoice, amount=10):
            gateway, grant = await deployment.gateway(), await deployment.grant()
            return await gateway.call("pay", {"invoice": invoice, "amount": amount}, grant=grant)

        await pay("before")
        parked = await pay("parked", 500)
        await create_backup(deployment.operator, tmp_path / "backup", timeout=120)
        await pay("after")
        export = await write_export(deployment, tmp_path / "export")
        await deployment.stop_replicas()

        deployment.kafka = replace(deployment.kafka, prefix=f"restored-{deployment.kafka.prefix}")
        home, backup = tmp_path / "home", BackupDirectory(tmp_path / "backup")
        deployment.data_directory, services = home, (deployment.kafka, deployment.opa)
        async with Restorer.from_backup(backup, backup.verify_files(), home, *services) as restorer:
            assert (await restorer.restore_backup(1)).warnings == []
        await reopen_clients(deployment)
        await deployment.start_replica()
        assert (await pay("after")).code is Code.RECOVERY_REQUIRED
        async with Recoverer.load_or_create(home, *services) as recoverer:
            await recoverer.recover_deployment([export], accept_data_loss=True)

        assert [(await pay(invoice)).replayed for invoice in ("before", "after", "new")] == [
            True,
            True,
            False,
        ]
        await (await deployment.approver()).approve(parked.approval_id)
        await wait_until(lambda: bank.run_counts["parked"])
        assert set(bank.run_counts.values()) == {1}
        await verify_chain(deployment)


@pytest.mark.long
@pytest.mark.parametrize("target", ["embedded broker", "another cluster"])
def test_a_project_is_backed_up_restored_and_recovered(tmp_path, request, target):
    original, backup = create_project(tmp_path / "original"), tmp_path / "backup"
    with original.start_deployment():
        grant = issue_grant(original)
        erased = pay_invoice(original, grant, "before", memo="Ann's address")
        rejected = pay_invoice(original, grant, "rejected", amount=500)
        with original.start_command("backup", tmp_path / "stopped") as command:
            wait_until_sync((tmp_path / "stopped").exists)
            assert command.stop_process(signal.SIGTERM) != 0
        assert not (tmp_path / "stopped").exists()
        digest = run_json_command(original, "backup", backup)["digest"]
        assert "is running" in original.run_command("restore", backup, check=False).stderr
        pay_invoice(original, grant, "after")
        original.run_command("approvals", "reject", rejected["approval_id"])
        original.run_command("audit", "erase", erased["id"])
        export = export_chain(original, tmp_path / "export")

    services = [request.getfixturevalue(name) for name in ("kafka", "opa") if target == "another cluster"]
    restored = create_project(tmp_path / "restored", *services)
    restored.run_command("restore", backup, "--digest", digest)
    assert "nothing was restored" in restored.run_command("restore", backup, check=False).stderr
    with restored.start_deployment() as process:
        assert "run `gateline recover`" in process.output
        assert pay_invoice(restored, grant, "after")["code"] == "recovery_required"
        problems = run_json_command(restored, "status", check=False)["problems"]
        assert "recovery_required" in [problem["code"] for problem in problems]
        preview = restored.run_command("recover", "--audit-export", export, check=False)
        assert (preview.returncode, preview.stdout[:22]) == (1, "acme: no export covers")
        restored.run_command("recover", "--audit-export", export, "--accept-data-loss")

        assert pay_invoice(restored, grant, "new")["code"] == "grant_revoked"
        grant = issue_grant(restored)
        assert pay_invoice(restored, grant, "after")["replayed"]
        assert pay_invoice(restored, grant, "rejected", amount=500)["code"] == "approval_rejected"
        assert pay_invoice(restored, grant, "new")["status"] == "OK"
        assert "Ann's address" not in restored.run_command("audit", "export", "--payloads").stdout
        restored.run_command("audit", "verify")
        restored.run_command("status")
    assert (tmp_path / "payments").read_text().split() == ["before", "after", "new"]


@pytest.mark.long
@pytest.mark.parametrize("directory_name", [".gateline", ".gateline/kafka"])
def test_a_copy_that_is_put_back_is_detected(tmp_path, directory_name):
    project = create_project(tmp_path / "project")
    with project.start_deployment():
        grant = issue_grant(project)
    snapshot = shutil.copytree(directory := project.root / directory_name, tmp_path / "snapshot")
    with project.start_deployment():
        assert pay_invoice(project, grant, "after")["status"] == "OK"
        export = export_chain(project, tmp_path / "export")
    shutil.rmtree(directory)
    snapshot.rename(directory)
    if directory_name == ".gateline/kafka":  # Leave only the workers' evidence.
        project.env["XDG_STATE_HOME"] = str(tmp_path / "state")

    with project.start_deployment():
        assert pay_invoice(project, grant, "after")["code"] == "recovery_required"
        project.run_command("recover", "--audit-export", export, "--accept-data-loss")
        assert pay_invoice(project, issue_grant(project), "after")["replayed"]
    assert (tmp_path / "payments").read_text() == "after\n"
