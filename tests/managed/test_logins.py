"""How a process finds its login, and gets tokens for it."""

import base64
import os
import time
from dataclasses import replace
from urllib.parse import parse_qs, urlsplit

import pytest

from gateline.client.credentials import Credential
from gateline.config import kafka_login, parse_config
from gateline.core.errors import ConfigError, CredentialError, UnavailableError
from gateline.core.principals import format_holder_principal
from gateline.core.settings import KafkaSettings
from gateline.runtime.process import build_toolset_environment, remove_secrets_from_environment
from gateline.runtime.worker import Worker
from gateline.stream.kafka import bearer_tokens
from gateline.stream.kafka.bearer_tokens import TokenError, get_token_provider
from gateline.stream.kafka.clients import build_connection_options
from tests.managed.provider import derive_password, run_token_endpoint

EXTERNAL = KafkaSettings("broker:9092", sasl_mechanism="PLAIN", prefix="prod.", logins="external")
OAUTH = replace(EXTERNAL, sasl_mechanism="OAUTHBEARER")
CLUSTER_ARN = "arn:aws:kafka:eu-west-1:111122223333:cluster/main/0a1b-1"


@pytest.fixture
def save_credential(tmp_path):
    def save_and_load(kafka=EXTERNAL, login_text=None):
        Credential("stage", "budget", None, "0a", "secret", kafka).save(tmp_path / "budget.json")
        if login_text is not None:
            (tmp_path / "budget.login.toml").write_text(login_text)
        return Credential.load(tmp_path / "budget.json")

    return save_and_load


def parse_kafka(tmp_path, **keys):
    return parse_config({"kafka": {"bootstrap": "broker:9092", **keys}}, tmp_path, check_files=False)


@pytest.mark.parametrize(
    ("holder", "expected"),
    [
        (("operator", None, "operator"), "operator"),
        (("stage", None, "executor.shop"), "stage.executor.shop"),
        (("harness", "acme", "harness"), "harness.acme"),
        (("harness", "acme*", "harness"), "harness-prefix.acme"),
        (("approver", "acme", "approver"), "approver.acme.approver"),
        (("issuer", "acme", "gateline:sign-in"), "sign-in-issuer.acme"),
    ],
)
def test_each_holder_has_its_documented_principal(holder, expected):
    assert format_holder_principal(*holder) == expected


def test_one_variable_gives_each_principal_its_own_password(save_credential, tmp_path, monkeypatch):
    (tmp_path / "prod.stage.budget").write_text("pass word\n")
    monkeypatch.setenv("GATELINE_KAFKA_PASSWORD_FILE", str(tmp_path / "{principal}"))
    monkeypatch.setenv("GATELINE_KAFKA_PORT", "tcp://10.0.0.1:9092")
    options = build_connection_options(save_credential().connection_settings)
    assert (options["sasl_plain_username"], options["sasl_plain_password"]) == (
        "prod.stage.budget",
        "pass word",
    )


def test_a_login_file_wins_over_all_variables(save_credential, tmp_path, monkeypatch):
    monkeypatch.setenv("GATELINE_KAFKA_PASSWORD", "another principal's")
    monkeypatch.setenv("GATELINE_KAFKA_SASL_MECHANISM", "SCRAM-SHA-512")
    login = save_credential(login_text='username = "KEY"\npassword_file = "secret"').connection_settings
    assert login == replace(EXTERNAL, username="KEY", password_file=str(tmp_path / "secret"))


@pytest.mark.parametrize(
    ("kafka", "login_text", "expected"),
    [
        (EXTERNAL, None, r"prod.stage.budget has no login: set password or password_file in .*budget.login"),
        (OAUTH, None, "GATELINE_KAFKA_TOKEN_URL or GATELINE_KAFKA_TOKEN_FILE"),
        (replace(EXTERNAL, security_protocol="SSL"), None, "set cert_file"),
        (EXTERNAL, 'pasword = "a"', 'did you mean "password"'),
        (EXTERNAL, "password = 5", "password: must be a string"),
        (EXTERNAL, "password", "is not valid TOML"),
        (EXTERNAL, 'password = "a"\ntoken_file = "b"', "only one of password and token_file"),
        (EXTERNAL, 'sasl_mechanism = "GSSAPI"', "sasl_mechanism: must be one of"),
        (OAUTH, 'token_url = "http://login.example"', "token_url: must use https"),
    ],
)
def test_a_missing_or_invalid_login_is_named(save_credential, kafka, login_text, expected):
    with pytest.raises(CredentialError, match=expected):
        build_connection_options(save_credential(kafka, login_text).connection_settings)


def test_a_missing_operator_password_names_password_env():
    with pytest.raises(CredentialError, match=r"kafka\.password_env"):
        kafka_login.load_login(EXTERNAL, "operator", None)


def test_an_unused_login_file_is_reported_once(save_credential, caplog):
    credential = save_credential(KafkaSettings("broker:9092"), 'password = "a"')
    assert [credential.connection_settings.password for _ in range(2)] == [None, None]
    assert caplog.text.count("budget.login.toml is ignored") == 1


def test_tools_cannot_read_the_password_variable(save_credential, tmp_path, monkeypatch):
    monkeypatch.setattr(kafka_login, "_hidden_variables", {})
    monkeypatch.setenv("GATELINE_KAFKA_PASSWORD", "secret")
    config = parse_config({"tools": {"shop": "tools:registry"}}, tmp_path)
    assert "GATELINE_KAFKA_PASSWORD" not in build_toolset_environment(config, "shop")
    remove_secrets_from_environment(config)
    assert "GATELINE_KAFKA_PASSWORD" not in os.environ
    assert save_credential().connection_settings.password == "secret"


def test_a_worker_never_presents_the_operators_certificate(save_credential, tmp_path):
    config = parse_kafka(tmp_path, security_protocol="SSL", cert_file="operator.pem")
    save_credential(replace(config.kafka, cert_file=None))
    (credential,) = Worker(config, ["budget"], tmp_path)._load_credentials().values()
    with pytest.raises(CredentialError, match=r"stage\.budget has no login: set cert_file"):
        build_connection_options(credential.connection_settings)


def test_a_credential_has_no_new_keys_unless_they_are_set(save_credential):
    assert "logins" not in save_credential(KafkaSettings("broker:9092")).to_json()
    assert save_credential().kafka == EXTERNAL


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"security_protocol": "SSL", "logins": "gateline"}, "kafka.logins: Gateline can create only SCRAM"),
        ({"token_url": "https://login.example"}, 'kafka.token_url: has no effect without .*"OAUTHBEARER"'),
        ({"sasl_mechanism": "OAUTHBEARER", "token_url": "http://login.example"}, "must use https"),
        ({"sasl_mechanism": "OAUTHBEARER", "oauth_extensions": "a"}, "must be name=value pairs"),
        ({"sasl_mechanism": "AWS_MSK_IAM"}, "kafka.msk_cluster_arn: missing"),
        ({"password_env": "A", "password_file": "b"}, "kafka.password_file: would replace password_env"),
        ({"principals": {"operator": "sa-1"}}, "kafka.principals: has no effect without logins"),
        ({"logins": "external", "principals": {"stage": {"budget": "sa-1"}}}, "kafka.principals.stage: must"),
    ],
)
def test_contradictory_settings_are_refused(tmp_path, keys, expected):
    with pytest.raises(ConfigError, match=expected):
        parse_kafka(tmp_path, **keys)


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        now = time.time()

        def time(self):
            return self.now

    monkeypatch.setattr(bearer_tokens, "time", instance := Clock())
    return instance


def test_a_token_is_shared_refreshed_at_half_its_lifetime_and_kept_through_an_outage(clock):
    with run_token_endpoint(lifetime=100) as endpoint:
        login = replace(OAUTH, username="a:b c", password=derive_password("a:b c"), token_url=endpoint.url)
        login = replace(login, oauth_scope="kafka", oauth_extensions="logicalCluster=lkc-1,pool=a=b")
        provider = get_token_provider(login)
        assert provider.extensions() == {"logicalCluster": "lkc-1", "pool": "a=b"}
        first_token = provider.get_token()
        clock.now += 49
        assert get_token_provider(replace(login)).get_token() == first_token
        assert endpoint.requests == [("a:b c", {"grant_type": ["client_credentials"], "scope": ["kafka"]})]

        endpoint.status, clock.now = 503, clock.now + 2
        assert provider.get_token() == provider.get_token() == first_token
        assert len(endpoint.requests) == 2
        clock.now += 50
        with pytest.raises(TokenError, match="HTTP 503") as failure:
            provider.get_token()
        assert isinstance(failure.value.reason, UnavailableError)

        endpoint.status, clock.now = 200, clock.now + 1
        assert provider.get_token().value != first_token.value


def test_a_wrong_client_secret_is_a_credential_error():
    with run_token_endpoint(lifetime=100) as endpoint, pytest.raises(TokenError) as failure:
        get_token_provider(
            replace(OAUTH, username="a", password="hunter2", token_url=endpoint.url)
        ).get_token()
    assert isinstance(failure.value.reason, CredentialError)
    assert "client 'a' (HTTP 401)" in str(failure.value) and "hunter2" not in str(failure.value)


def test_a_replaced_token_file_is_read_again(tmp_path, clock):
    provider = get_token_provider(replace(OAUTH, token_file=str(tmp_path / "token")))
    for token in ("first", "second"):
        (tmp_path / "token").write_text(token + "\n")
        clock.now += 1.5
        assert provider.get_token().value == token


@pytest.mark.parametrize(("profile", "expected_key"), [(None, "DEFAULTKEY"), ("budget", "PROFILEKEY")])
def test_an_msk_token_is_signed_for_the_clusters_region(tmp_path, monkeypatch, profile, expected_key):
    (tmp_path / "aws").write_text("[budget]\naws_access_key_id = PROFILEKEY\naws_secret_access_key = dummy\n")
    for name, value in {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "DEFAULTKEY",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "aws"),
        "AWS_CONFIG_FILE": str(tmp_path / "no-config"),
    }.items():
        monkeypatch.setenv(name, value)
    login = replace(EXTERNAL, sasl_mechanism="AWS_MSK_IAM", msk_cluster_arn=CLUSTER_ARN, aws_profile=profile)
    options = build_connection_options(login)
    token = options["sasl_oauth_token_provider"].get_token()
    query = parse_qs(urlsplit(base64.urlsafe_b64decode(token.value + "==").decode()).query)
    access_key, _, region, *_ = query["X-Amz-Credential"][0].split("/")
    assert (options["sasl_mechanism"], access_key, region) == ("OAUTHBEARER", expected_key, "eu-west-1")
    assert query["Action"] == ["kafka-cluster:Connect"] and 0 < token.expiry_time - time.time() <= 900
