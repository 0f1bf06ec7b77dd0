"""The released commit's workers run on an external cluster, and are replaced with the current ones."""

import shutil
import subprocess
from contextlib import ExitStack, aclosing
from pathlib import Path

import pytest

from gateline import Gateway, Operator
from gateline.client.operator import migration
from gateline.config import load_config
from gateline.core.errors import ConfigError, CredentialError
from gateline.stream.kafka.log import KafkaLog
from gateline.stream.log import Partition
from tests.deployment import wait_until
from tests.project import Project
from tests.upgrade import released_client, workload
from tests.upgrade.records import has_record
from tests.upgrade.release import require_release

pytestmark = pytest.mark.timeout(600)


class ReleasedCommands:
    def __init__(self, project):
        self.project, self.python = project, require_release()

    def run_python(self, *arguments):
        command, project = [self.python, "-P", *arguments], self.project
        completed = subprocess.run(command, cwd=project.root, env=project.env, capture_output=True, text=True)
        assert not completed.returncode, completed.stdout + completed.stderr
        return completed.stdout.strip()

    def run_client(self, *arguments):
        return self.run_python(released_client.__file__, *arguments)

    def start_worker(self, *stages):
        program = [self.python, "-P", "-m", "gateline"]
        return self.project.start_command("worker", *stages, program=program).wait_until_ready()


@pytest.fixture
def project(tmp_path, kafka, opa):
    source = Path(__file__).with_name("project")
    project = Project.create_from_template(
        tmp_path, kafka, opa, {"gateline.toml": (source / "gateline.toml").read_text()}
    )
    shutil.copytree(source, tmp_path, ignore=shutil.ignore_patterns("gateline.toml"), dirs_exist_ok=True)
    return project


@pytest.mark.long
async def test_workers_are_replaced_and_released_clients_keep_working(project, monkeypatch):
    released, ledger = ReleasedCommands(project), project.root / "ledger.txt"
    for name in ("KAFKA_PASSWORD", "OPA_TOKEN"):
        monkeypatch.setenv(name, project.env[name])
    released.run_python("-m", "gateline", "apply")
    grant = released.run_client("issue_grant")
    async with (
        Operator.connect(credential=project.load_credential("operator")) as operator,
        Gateway.connect(credential=project.load_credential("harness")) as gateway,
    ):
        with ExitStack() as workers:
            with released.start_worker("gates"):
                unread_id = released.run_client("propose_transfer", grant, "unread")
                await wait_until(lambda: has_record(operator.log, "execute.transfers", unread_id))
                executor = workers.enter_context(project.start_command("worker", "executor"))
                await wait_until(lambda: "is waiting for stored format 5" in executor.output)
                with monkeypatch.context() as patch:
                    patch.setattr(migration, "GROUP_EXIT_TIMEOUT", 0)
                    with pytest.raises(ConfigError, match=r"earlier version are running \(grant, .*audit\)"):
                        await operator.apply(load_config(project.root / "gateline.toml"), {})
            assert not ledger.exists()
            assert "migrated to 5, with 1 open calls" in project.run_command("apply").stdout
            workers.enter_context(project.start_worker("gates"))
            assert (await gateway.wait(unread_id, timeout=60)).ok

            # The released credentials cannot run a released worker, or write what executors used to.
            for stage, transactional_id in (("policy", "stage.policy.0"), ("executor.billing", None)):
                credential = project.load_credential("stage", name=stage)
                async with aclosing(KafkaLog(credential.connection_settings)) as log:
                    with pytest.raises(CredentialError):
                        async with aclosing(await log.open_writer(transactional_id)) as writer:
                            await writer.write_records({Partition("journal"): [(None, b"{}", ())]})

            # The toolset's workers are busy, so the last call is queued when its grant is revoked.
            revoked_grant = released.run_client("issue_grant")
            for name in ("blocked-1", "blocked-2"):
                released.run_client("propose_transfer", grant, name)
            queued_id = released.run_client("propose_transfer", revoked_grant, "revoked")
            await wait_until(lambda: has_record(operator.log, "state.executor.transfers", queued_id))
            grant_id = released.run_client("revoke_grant", revoked_grant)
            project.run_command("apply")  # A released operator does not write the executors' control topics.
            assert await has_record(operator.log, "control.transfers", grant_id)
            (project.root / "unblock").touch()
            assert (await gateway.wait(queued_id, timeout=60)).code == "grant_revoked"
            assert sorted(ledger.read_text().split()) == ["blocked-1", "blocked-2", "unread"]

            assert released.run_client("list_audit_faults") == ""
            released.run_python(workload.__file__)
            # The changelog's exception: its grants name a person, and their calls' records have a pseudonym.
            assert released.run_client("list_audit_faults") == "no grant"
            project.run_command("audit", "verify", "--tenant", "acme", "--anchor", "anchor.json", "--journal")
