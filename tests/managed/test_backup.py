"""Backup, restore, recovery and on-call commands on one broker, with external logins and the printed ACLs."""

import json

import pytest

from gateline.client.credentials import Credential
from gateline.stream.topology import load_topology
from tests.backup.test_commands import create_project, export_chain, issue_grant, pay_invoice
from tests.managed.provider import derive_password, run_managed_cluster
from tests.managed.test_clusters import add_printed_acls, check_logs

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

HOLDERS = [
    *("operator", "harness.acme", "auditor.acme", "approver.acme.alice", "oncall.dana"),
    *(f"stage.{name}" for name in load_topology().get_stage_principals(["bank"])),
]
USERNAMES = [prefix + name for prefix in ("original.", "restored.") for name in HOLDERS]


@pytest.fixture
async def cluster(tmp_path):
    for username in USERNAMES:
        (tmp_path / username).write_text(derive_password(username))
    async with run_managed_cluster(tmp_path, 1, USERNAMES) as cluster:
        yield cluster


async def create_managed_project(cluster, opa, root):
    project = create_project(root, opa=opa)
    project.env["GATELINE_KAFKA_PASSWORD_FILE"] = str(root.parent / "{principal}")
    project.add_table(
        "kafka",
        bootstrap=cluster.bootstrap_by_listener["PASSWORD"],
        logins="external",
        security_protocol="SASL_PLAINTEXT",
        sasl_mechanism="PLAIN",
        prefix=f"{root.name}.",
        partitions=1,
        replication=1,
    )
    await add_printed_acls(cluster, project)
    return project


async def test_a_recovery_restores_a_write_and_an_oncall_action(cluster, opa, tmp_path):
    original, backup = await create_managed_project(cluster, opa, tmp_path / "original"), tmp_path / "backup"
    oncall_file = tmp_path / "dana.json"
    with original.start_deployment():
        original.run_command("keys", "add-oncall", "dana", "--out", oncall_file)
        await add_printed_acls(cluster, original)
        grant = issue_grant(original)
        original.run_command("backup", backup)
        assert pay_invoice(original, grant, "after")["status"] == "OK"
        original.run_command("tools", "disable", "pay", "--credential", oncall_file)
        original.run_command("status", "--credential", oncall_file)
        export = export_chain(original, tmp_path / "export")
        check_logs(original)

    restored = await create_managed_project(cluster, opa, tmp_path / "restored")
    assert "--print-acls" in restored.run_command("restore", backup).stderr
    assert "restored.oncall.dana" in (await add_printed_acls(cluster, restored)).stdout
    stored = json.loads(oncall_file.read_text())
    stored["kafka"]["prefix"] = "restored."
    Credential.from_json(json.dumps(stored)).save(oncall_file)
    with restored.start_deployment():
        restored.run_command("recover", "--audit-export", export, "--accept-data-loss")
        grant = issue_grant(restored)
        assert pay_invoice(restored, grant, "new")["code"] == "tool_disabled"
        restored.run_command("tools", "enable", "pay")
        assert pay_invoice(restored, grant, "after")["replayed"]
        restored.run_command("status", "--credential", oncall_file)
    assert (tmp_path / "payments").read_text() == "after\n"
