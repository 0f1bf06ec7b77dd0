"""`gateline up` under a low open-file limit, and project directories that are copied or moved."""

import os
import shutil
import subprocess

import pytest

from gateline import BlockingGateway, UnavailableError
from gateline.client.credentials import Credential
from gateline.core.settings import KafkaSettings
from gateline.embedded.data_directory import DataDirectory
from tests.project import COMMAND_TIMEOUT, GATELINE_COMMAND, Project, wait_until_sync

SETTINGS = 'tools.shop = "tools:registry"\nembedded.partitions = 8\ntenants.acme.approvers = ["alice"]\n'


def create_project(root):
    project = Project.create_from_template(root, files={"gateline.toml": SETTINGS})
    shutil.rmtree(root / "policy")
    return project


def limit_open_files(option):
    return ["sh", "-c", f'ulimit {option} 256 && exec "$@"', "sh", *GATELINE_COMMAND]


def test_a_low_hard_limit_on_open_files_is_reported(tmp_path):
    project = create_project(tmp_path)
    with project.start_command("up", program=limit_open_files("-n")) as up:
        assert "open files, and the hard limit is 256" in up.wait_for_line("error")
        assert up.process.wait(COMMAND_TIMEOUT) == 1


@pytest.mark.timeout(900)
@pytest.mark.long
def test_up_starts_under_a_low_soft_limit_and_a_copy_cannot_reach_it(tmp_path):
    original, copy = create_project(tmp_path / "original"), Project(tmp_path / "copy")
    with original.start_command("up", "--no-console", program=limit_open_files("-Sn")).wait_until_ready():
        grant = original.run_command(
            "grant", "issue", "--agent", "bot", "--capability", "orders:read"
        ).stdout.strip()
        call = ("call", "get_order", '{"order_id": "A1"}', "--grant", grant)
        # Ignore the exit code, since the broker may delete a file during the copy.
        subprocess.run(["cp", "-a", original.root, copy.root], check=False)

        for command in (call, ("tenant", "suspend", "acme"), ("console", "--as", "alice"), ("apply",)):
            refused = copy.run_command(*command, check=False)
            assert refused.returncode == 1 and "is not running" in refused.stderr, refused
        with pytest.raises(UnavailableError, match="original of a copy"):
            BlockingGateway.connect(credential=copy.load_credential("harness")).__enter__()
        with copy.start_command("worker", "grant") as worker:
            wait_until_sync(lambda: "original of a copy" in worker.output)

        original.run_command(*call)


async def claim_broker_directory(root):
    """Claim the broker's data directory as `up` does. Return it and the credential that `apply` saves."""
    data_directory = DataDirectory(root / ".gateline/kafka")
    await data_directory.acquire_with_ports(2)
    kafka = KafkaSettings(f"127.0.0.1:{data_directory.ports[0]}", "PLAINTEXT")
    return data_directory, Credential("operator", "operator", None, "0" * 16, "s" * 43, kafka)


def get_credential_file(root):
    return root / ".gateline/credentials/operator.json"


async def test_a_copy_takes_new_ports_and_refuses_credentials_that_name_the_old_ones(tmp_path):
    original_directory, credential = await claim_broker_directory(tmp_path / "original")
    credential.save(get_credential_file(tmp_path / "original"))
    original_directory.release_lock()
    shutil.copytree(tmp_path / "original", tmp_path / "copy")

    copied_directory, updated_credential = await claim_broker_directory(tmp_path / "copy")
    assert set(copied_directory.ports).isdisjoint(original_directory.ports)
    with pytest.raises(UnavailableError):
        Credential.load(file := get_credential_file(tmp_path / "copy")).check_address()
    updated_credential.save(file)
    assert Credential.load(file).connection_settings == updated_credential.kafka
    copied_directory.release_lock()


async def test_a_copy_made_of_hard_links_is_refused_although_it_shares_the_lock(tmp_path):
    data_directory, credential = await claim_broker_directory(tmp_path / "original")
    credential.save(get_credential_file(tmp_path / "original"))
    shutil.copytree(tmp_path / "original", tmp_path / "copy", copy_function=os.link)
    with pytest.raises(UnavailableError):
        Credential.load(get_credential_file(tmp_path / "copy")).check_address()
    data_directory.release_lock()


async def test_a_moved_directory_keeps_its_ports_and_credentials(tmp_path):
    data_directory, credential = await claim_broker_directory(tmp_path / "before")
    credential.save(get_credential_file(tmp_path / "before"))
    (tmp_path / "before").rename(tmp_path / "after")
    assert Credential.load(get_credential_file(tmp_path / "after")).connection_settings == credential.kafka
    data_directory.release_lock()

    moved_directory, _ = await claim_broker_directory(tmp_path / "after")
    assert moved_directory.ports == data_directory.ports
    assert Credential.load(get_credential_file(tmp_path / "after")).connection_settings == credential.kafka
    moved_directory.release_lock()
