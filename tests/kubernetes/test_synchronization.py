import re
import shutil
from collections import defaultdict
from pathlib import Path

import pytest

from gateline import ConfigError, CredentialError, UnavailableError
from gateline.client.credentials import get_credential_path
from gateline.config import parse_config
from gateline.config.files import write_private
from gateline.core.control import TENANT_ROLES
from gateline.core.people import SIGN_IN_NAME
from gateline.runtime.kubernetes.release import Release
from gateline.runtime.kubernetes.synchronization import synchronize_credentials
from gateline.stream.topology import load_topology

RELEASE = Release(
    "operator",
    {name: f"stage-{name}" for name in load_topology().get_stage_principals(["shop"])},
    {role: f"role-{role}" for role in TENANT_ROLES},
    max_tool_timeout=60,
)
HOLDERS = [
    ("operator",),
    ("stage", None, "executor.shop"),
    ("oncall", None, "dana"),
    ("harness", "acme"),
    ("harness", "shop-*"),
    ("issuer", "a__40", SIGN_IN_NAME),
    ("approver", "pending-changes", "ann_@example.com"),
]


class InMemorySecretStore:
    def __init__(self):
        self.secrets, self.unavailable_name = defaultdict(dict), None

    def read_secret(self, name):
        return dict(self.secrets[name])

    def update_secret(self, name, changes):
        if name == self.unavailable_name:
            raise UnavailableError(name)
        assert all(re.fullmatch(r"[-._a-zA-Z0-9]+", key) for key in changes)
        self.secrets[name] = {key: text for key, text in (self.secrets[name] | changes).items() if text}


def read_files(home):
    return {path.relative_to(home): path.read_text() for path in home.glob("*/**/*.json")}


@pytest.fixture
def store():
    return InMemorySecretStore()


@pytest.fixture
def homes(tmp_path, store):
    """Two directories with the same credentials."""
    first, second = tmp_path / "first", tmp_path / "second"
    for holder in HOLDERS:
        write_private(get_credential_path(first, *holder), str(holder))
    write_private(first / "pending-changes/1.json", "pending")
    for home in (first, second):
        synchronize_credentials(home, RELEASE, store)
    return first, second


def test_files_reach_their_own_secret_and_return_to_the_same_path(homes, store):
    assert read_files(homes[0]) == read_files(homes[1])
    assert {name: len(data) for name, data in store.secrets.items() if data} == {
        "operator": 3,
        "stage-executor.shop": 1,
        "role-harness": 2,
        "role-issuer": 1,
        "role-approver": 1,
    }
    assert get_credential_path(homes[1], "operator").stat().st_mode & 0o777 == 0o600


def test_changes_and_deletions_in_two_directories_are_merged(homes, store):
    first, second = homes
    write_private(get_credential_path(first, "operator"), "rotated")
    get_credential_path(second, "harness", "acme").unlink()
    for home in (first, second, first):
        synchronize_credentials(home, RELEASE, store)
    assert read_files(first) == read_files(second)
    assert store.secrets["operator"]["operator.json"] == "rotated"
    assert not get_credential_path(first, "harness", "acme").exists()


@pytest.mark.parametrize("wiped_side", ["directory", "secrets"])
def test_a_wiped_side_is_restored_from_the_other(homes, store, wiped_side):
    expected_files, expected_secrets = read_files(homes[0]), dict(store.secrets)
    if wiped_side == "directory":
        shutil.rmtree(homes[0] / "credentials")
    else:
        store.secrets.clear()
    synchronize_credentials(homes[0], RELEASE, store)
    assert (read_files(homes[0]), store.secrets) == (expected_files, expected_secrets)


def test_another_deployments_directory_is_refused_and_nothing_changes(homes, store, tmp_path):
    for holder in (("operator",), ("auditor", "other")):
        write_private(get_credential_path(tmp_path / "other", *holder), "other")
    expected_files, expected_secrets = read_files(tmp_path / "other"), dict(store.secrets)
    with pytest.raises(CredentialError, match="belongs to another deployment"):
        synchronize_credentials(tmp_path / "other", RELEASE, store)
    assert (read_files(tmp_path / "other"), store.secrets) == (expected_files, expected_secrets)


def test_a_write_ahead_file_stays_stored_until_its_credentials_are(homes, store):
    write_private(get_credential_path(homes[0], "auditor", "acme"), "issued")
    (homes[0] / "pending-changes/1.json").unlink()
    store.unavailable_name = "role-auditor"
    with pytest.raises(UnavailableError):
        synchronize_credentials(homes[0], RELEASE, store)
    assert "pending-changes.1.json" in store.secrets["operator"]


def test_keys_that_gateline_did_not_write_are_kept_and_not_copied(homes, store):
    foreign_keys = dict.fromkeys(["notes.txt", "grant.json", "x.__2E__2E__2Fexecutor.shop.json"], "foreign")
    store.secrets["stage-executor.shop"] |= foreign_keys
    synchronize_credentials(homes[0], RELEASE, store)
    assert "foreign" not in read_files(homes[0]).values()
    assert store.secrets["stage-executor.shop"].items() > foreign_keys.items()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tools": {"shop": "a:b", "crm": "a:c"}}, "add executors.crm"),
        ({}, "values have executors.shop"),
        ({"tools": {"shop": "a:b"}, "limits": {"max_tool_timeout": "2m"}}, "120 s, and the chart's"),
    ],
)
def test_a_project_that_does_not_fit_the_release_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        RELEASE.check_config(parse_config(settings, Path("/nonexistent"), check_files=False))
