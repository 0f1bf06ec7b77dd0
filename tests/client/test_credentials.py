import stat
from dataclasses import replace

import pytest

from gateline.client.credentials import (
    Credential,
    find_credential,
    find_credential_file,
    find_home,
    get_credential_path,
)
from gateline.core.errors import ConfigError, CredentialError
from gateline.core.settings import KafkaSettings

HARNESS_CREDENTIAL = Credential(
    "harness", "harness", "acme", "1", "s3cret", KafkaSettings("b:1", username="u"), "s3cret"
)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in ("GATELINE_HOME", "GATELINE_CONFIG", "GATELINE_CREDENTIAL"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "gateline.toml").touch()
    monkeypatch.chdir(tmp_path)
    return tmp_path / ".gateline"


def save_credential(home, **fields):
    credential = replace(HARNESS_CREDENTIAL, **fields)
    credential.save(path := get_credential_path(home, credential.role, credential.tenant, credential.name))
    return path


def test_a_saved_credential_is_private_and_found_from_any_project_subdirectory(home, monkeypatch):
    path = save_credential(home)
    (subdirectory := home.parent / "src" / "deep").mkdir(parents=True)
    monkeypatch.chdir(subdirectory)
    assert (find_home(), find_credential("harness")) == (home, HARNESS_CREDENTIAL)
    assert [stat.S_IMODE(saved_path.stat().st_mode) for saved_path in (path, path.parent)] == [0o600, 0o700]


def test_a_file_or_a_variable_with_a_byte_order_mark_and_crlf_reads_the_same(tmp_path, monkeypatch):
    text = "\ufeff" + "\r\n" * 9 + HARNESS_CREDENTIAL.to_json().replace("\n", "\r\n")
    (file := tmp_path / "c.json").write_bytes(text.encode())
    for value, expected_file in ((text, None), (str(file), file)):
        monkeypatch.setenv("GATELINE_CREDENTIAL", value)
        assert find_credential("harness", "acme") == HARNESS_CREDENTIAL
        assert find_credential_file(HARNESS_CREDENTIAL, None) == expected_file


@pytest.mark.parametrize(
    "text",
    [
        HARNESS_CREDENTIAL.to_json()[:-9],
        f"'{HARNESS_CREDENTIAL.to_json()}'",
        HARNESS_CREDENTIAL.to_json().replace('"v": 1', '"v": 2'),
    ],
)
def test_a_corrupt_credential_is_refused_without_showing_its_secret(text):
    with pytest.raises(CredentialError, match="is not a credential") as raised:
        find_credential("harness", source=text)
    assert "s3cret" not in str(raised.value) + repr(HARNESS_CREDENTIAL) + repr(
        HARNESS_CREDENTIAL.connection_settings
    )


def test_a_credential_of_another_tenant_or_role_is_never_used(home, monkeypatch):
    monkeypatch.setenv("GATELINE_CREDENTIAL", str(save_credential(home)))
    with pytest.raises(CredentialError, match="tenant is 'acme'"):
        find_credential("harness", "globex")
    with pytest.raises(CredentialError, match="role is 'harness'"):
        find_credential("auditor", source=HARNESS_CREDENTIAL)


def test_an_oncall_credential_in_the_environment_does_not_fall_back_to_the_operators(home, monkeypatch):
    operator_file = save_credential(home, role="operator", name="operator", tenant=None)
    oncall_file = save_credential(home, role="oncall", name="dana", tenant=None)
    monkeypatch.setenv("GATELINE_CREDENTIAL", str(oncall_file))
    with pytest.raises(CredentialError, match="GATELINE_CREDENTIAL is 'oncall', but 'operator' is needed"):
        find_credential("operator")
    assert find_credential("operator", source=operator_file).role == "operator"


def test_another_role_in_the_environment_falls_back_to_the_project_or_is_named(home, monkeypatch):
    monkeypatch.setenv("GATELINE_CREDENTIAL", str(save_credential(home)))
    with pytest.raises(CredentialError, match=r"GATELINE_CREDENTIAL is 'harness'.*no auditor credential"):
        find_credential("auditor")
    save_credential(home, role="auditor", name="auditor")
    assert find_credential("auditor").role == "auditor"


def test_an_ambiguous_match_names_the_option_that_selects_one(home):
    for name in ("alice", "bob"):
        save_credential(home, role="approver", name=name)
    with pytest.raises(CredentialError, match="--as"):
        find_credential("approver")
    assert find_credential("approver", allow_any_approver=True).name == "alice"
    save_credential(home, role="approver", name="gina", tenant="globex")
    with pytest.raises(CredentialError, match="--tenant"):
        find_credential("approver", allow_any_approver=True)


@pytest.mark.parametrize("tenant", ["*", "../acme"])
def test_a_tenants_name_is_never_a_pattern_or_a_path(home, tenant):
    save_credential(home)
    with pytest.raises(ConfigError):
        find_credential("harness", tenant)
