import re
import tomllib
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateline.config import load_config, parse_config, parse_tenant
from gateline.core.durations import parse_duration
from gateline.core.errors import ConfigError
from gateline.core.settings import (
    Cap,
    Config,
    KafkaSettings,
    OpaSettings,
    PolicySettings,
    Profile,
    TenantSettings,
)

PAGE = (Path(__file__).parents[2] / "docs/reference/configuration.md").read_text()
EXAMPLE, EXTERNAL_SERVICES = re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def load_toml(tmp_path, monkeypatch):
    monkeypatch.delenv("GATELINE_CONFIG", raising=False)
    (tmp_path / "policy").mkdir()

    def load_text(text, encoding="utf-8"):
        (tmp_path / "gateline.toml").write_bytes(text.encode(encoding))
        return load_config(tmp_path)

    return load_text


def test_an_empty_file_gives_the_defaults(load_toml, tmp_path):
    assert load_toml("") == Config(tmp_path)


def test_documented_example_parses_to_the_documented_settings(load_toml, tmp_path):
    config = load_toml(EXAMPLE)
    assert config.tools["desk"].source == "tools:registry"
    assert config.policy == PolicySettings("opa", tmp_path / "policy", ["desk"])
    assert config.tenants["acme"] == TenantSettings(
        approvers=["alice", "bob"],
        caps={"calls": Cap("10000", 3600, by="agent"), "usd": Cap("1000.50", "day", "Europe/London")},
        policy=PolicySettings("opa", tmp_path / "policy", ["desk"], ["get_account"]),
    )
    assert config.profiles == {"trader": Profile(["trade:paper_execute"], "WRITE", {"usd": "500"}, 3600)}


def test_external_services_read_their_secrets_from_the_environment(load_toml, monkeypatch):
    monkeypatch.setenv("KAFKA_PASSWORD", "hunter2")
    monkeypatch.delenv("OPA_TOKEN", raising=False)
    config = load_toml(EXTERNAL_SERVICES)
    assert config.kafka == KafkaSettings("kafka-1:9093,kafka-2:9093", username="admin", password="hunter2")
    assert config.opa == OpaSettings("https://opa:8181")
    assert (config.partitions, config.replication) == (4, 3)
    assert "hunter2" not in repr(config)


def test_limits_and_toolset_tables_are_read(load_toml):
    config = load_toml("""
        embedded.partitions = 2
        approvals.expires = "1h30m"
        limits.max_tool_timeout = 90
        tools.files = { workers = 8, mcp = { command = ["serve"] } }
    """)
    assert (config.partitions, config.approvals_expire, config.max_tool_timeout) == (2, 5400, 90)
    assert (config.tools["files"].workers, config.tools["files"].mcp) == (8, {"command": ["serve"]})


def test_integer_in_exponent_notation_is_loaded_as_int(load_toml):
    quota = load_toml("tenants.acme.quota = 1e6").tenants["acme"].quota
    assert (quota, type(quota)) == (1_000_000, int)


def test_mcp_tool_cost_is_loaded_unchanged(load_toml):
    tool = f'{{ digest = "{"0" * 64}", cost.usd = ["amount", [2]] }}'
    config = load_toml(f'tools.files.mcp = {{ command = ["serve"], tools.a = {tool} }}')
    assert config.tools["files"].mcp["tools"]["a"]["cost"] == {"usd": ["amount", [2]]}


def test_tenant_inherits_defaults_that_follow_it_in_the_file(load_toml, tmp_path):
    config = load_toml("""
        tenants.acme = { caps.usd = { max = 5, per = "day" }, policy.timeout = 3 }
        tenant_defaults = { caps.calls = { max = 9, per = 60 }, policy.check_reads = true, quota = 2048 }
        policy.engine = "cedar"
    """)
    assert config.tenants["acme"] == TenantSettings(
        caps={"calls": Cap("9", 60), "usd": Cap("5", "day")},
        policy=PolicySettings("cedar", tmp_path / "policy", check_reads=True, timeout=3),
        quota=2048,
    )


def test_a_file_saved_on_windows_reads_the_same(load_toml):
    assert load_toml(EXAMPLE.replace("\n", "\r\n"), "utf-8-sig") == load_toml(EXAMPLE)
    with pytest.raises(ConfigError, match="not UTF-8"):
        load_toml(EXAMPLE, "utf-16")


def test_file_is_located_in_a_parent_directory_or_by_environment_variable(load_toml, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path / "policy")
    with pytest.raises(ConfigError, match="gateline init"):
        load_config()
    config = load_toml(EXAMPLE)
    assert load_config() == config
    monkeypatch.setenv("GATELINE_CONFIG", "other.toml")
    with pytest.raises(ConfigError, match=r"cannot read .*other\.toml"):
        load_config()


def format_cap(body):
    return f"tenants.acme.caps.usd = {{ {body} }}"


@pytest.mark.parametrize(
    ("text", "key", "suggestion"),
    [
        ("[tenant.acme]", "tenant", '"tenants"?'),
        ("tenants.acme.aprovers = []", "tenants.acme.aprovers", '"approvers"?'),
        ("limits.zzz = 1", "limits.zzz", "one of max_tool_timeout"),
        ('tenants.acme.approvers = "alice"', "tenants.acme.approvers", '["alice", "bob"]'),
        ("tenants.acme.approvers = [1]", "tenants.acme.approvers[0]", '"alice"'),
        ('tenants.acme.approvers = ["a b"]', "tenants.acme.approvers", "letters"),
        ("[[tenants]]", "tenants", "a table"),
        ("[tenants.Acme]", "tenants.Acme", "lower-case"),
        ("tenants.acme.quota = true", "tenants.acme.quota", "bytes a second"),
        ('approvals.expires = "1 day"', "approvals.expires", '"24h"'),
        ("policy.timeout = 0", "policy.timeout", "above zero"),
        ('policy.path = "policies"', "policy.path", '"policy"?'),
        ('policy.engine = "OPA"', "policy.engine", '"opa"?'),
        ('tenants.acme.policy.path = "zzz"', "tenants.acme.policy.path", "create it"),
        (format_cap('max = -1, per = "1h"'), "tenants.acme.caps.usd.max", "zero or more"),
        (format_cap('max = "1,000", per = "1h"'), "tenants.acme.caps.usd.max", '"1000.50"'),
        (format_cap('max = nan, per = "1h"'), "tenants.acme.caps.usd.max", '"1000.50"'),
        (format_cap('max = 12345678901234567.5, per = "1h"'), "tenants.acme.caps.usd.max", "quotes"),
        (format_cap("max = 1"), "tenants.acme.caps.usd.per", '"24h"'),
        (format_cap('per = "1h"'), "tenants.acme.caps.usd.max", '"1000.50"'),
        (format_cap('maxx = 1, per = "1h"'), "tenants.acme.caps.usd.maxx", '"max"?'),
        (format_cap('max = 1, per = "daily"'), "tenants.acme.caps.usd.per", '"day"'),
        (
            format_cap('max = 1, per = "day", tz = "Europe/Londn"'),
            "tenants.acme.caps.usd.tz",
            '"Europe/London"?',
        ),
        (format_cap('max = 1, per = "24h", tz = "UTC"'), "tenants.acme.caps.usd.tz", 'per = "day"'),
        ('profiles.p.capabilities = ["trade:*"]', "profiles.p.capabilities", "name each one"),
        ('profiles.p.ceiling = "write"', "profiles.p.ceiling", '"WRITE"?'),
        ('tools.desk = "tools.py"', "tools.desk", '"tools:registry"'),
        ("tools.desk.workers = 2", "tools.desk", "source"),
        ('kafka = { bootstrap = "k:1", password = "hunter2" }', "kafka.password", "password_env"),
        ('kafka.bootstrap = "kafka://a:hunter2@k:1"', "kafka.bootstrap", "no scheme"),
        (
            'kafka = { bootstrap = "k:1", security_protocol = "SSL", username = "a" }',
            "kafka.username",
            "SASL",
        ),
        ('kafka.bootstrap = "k:1"\nembedded.partitions = 2', "embedded", "kafka.partitions"),
        ('opa.url = "https://a:hunter2@opa"', "opa.url", "no login"),
    ],
)
def test_invalid_setting_is_reported_with_its_key_and_a_suggestion(load_toml, text, key, suggestion):
    with pytest.raises(ConfigError) as raised:
        load_toml(text)
    assert f"gateline.toml: {key}: " in str(raised.value)
    assert suggestion in str(raised.value)
    assert "hunter2" not in str(raised.value)


def test_a_syntax_error_is_reported_with_its_line(load_toml):
    with pytest.raises(ConfigError, match=r"not valid TOML.*line 2"):
        load_toml("[policy]\nengine = opa\n")


def test_a_tenant_made_at_run_time_equals_one_in_the_file(load_toml):
    config, table = load_toml(EXAMPLE), tomllib.loads(EXAMPLE)["tenants"]["acme"]
    assert parse_tenant(table, config.tenant_defaults, config.root, config.policy) == config.tenants["acme"]
    with pytest.raises(ConfigError, match=r"^cap: unknown key"):
        parse_tenant({"cap": {}}, config.tenant_defaults, config.root)


def iterate_keys(table):
    for key, value in table.items():
        yield table, key
        if isinstance(value, dict):
            yield from iterate_keys(value)


SCALARS = st.one_of(st.booleans(), st.integers(), st.floats(), st.text(), st.dates())


@given(st.data(), SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.text(), SCALARS, max_size=2))
def test_any_value_under_any_key_is_accepted_or_a_config_error(tmp_path_factory, data, value):
    root = tmp_path_factory.getbasetemp()
    (root / "policy").mkdir(exist_ok=True)
    document = tomllib.loads(EXAMPLE + EXTERNAL_SERVICES)
    table, key = data.draw(st.sampled_from(list(iterate_keys(document))))
    table[key] = value
    try:
        assert parse_config(document, root).root == root
    except ConfigError as error:
        assert key in str(error)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("90s", 90),
        ("15m", 900),
        ("7d", 604_800),
        ("1h30m", 5400),
        ("1.5h", 5400),
        ("250ms", 0.25),
        (2, 2),
        (timedelta(minutes=1), 60),
    ],
)
def test_durations_are_read_as_seconds(value, expected):
    assert parse_duration(value) == expected


@pytest.mark.parametrize(
    "value", ["", "90", "1M", "-1s", "0s", "1s1h", True, None, float("nan"), float("inf")]
)
def test_invalid_duration_is_rejected(value):
    with pytest.raises(ConfigError, match="duration"):
        parse_duration(value)


def test_gate_only_host_needs_no_policy_directory(tmp_path):
    (tmp_path / "gateline.toml").write_text('[policy]\n[tenants.acme.policy]\npath = "acme"\n')
    config = load_config(tmp_path, check_files=False)
    assert (config.policy.path, config.tenants["acme"].policy.path) == (
        tmp_path / "policy",
        tmp_path / "acme",
    )
    with pytest.raises(ConfigError, match="does not exist"):
        load_config(tmp_path)


def test_the_alerts_webhook_is_an_address(load_toml):
    address = "https://alerts.example.com/hook?team=risk"
    assert load_toml(f'alerts.webhook = "{address}"').alerts_webhook == address
    with pytest.raises(ConfigError, match=r"alerts\.webhook: must be an http or https address"):
        load_toml('alerts.webhook = "alerts.example.com"')


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("", "tools.files.mcp: needs either command"),
        ('comand = ["serve"]', 'mcp.comand: unknown key; did you mean "command"?'),
        ('command = "serve --now"', "mcp.command: must be a list of the program and its arguments"),
        ('command = ["serve"]\ntoken_env = "T"', "mcp.token_env: has no effect without url"),
        ('url = "https://a.example"\ntoken = "s"', "mcp.token: secrets stay out of this file"),
        ('url = "http://localhost.example/mcp"\ntoken_env = "T"', "mcp.url: would carry the token"),
        ('url = "https://a.example"\ntoken_env = "T"\ntoken_file = "t"', "mcp.token_file: cannot be used"),
        ('url = "https://a.example"\nheaders.X-Api-Key = "s"', "headers.X-Api-Key: secrets stay out"),
        ('url = "https://a.example"\nheaders."a b" = "c"', "headers.a b: is not the name of an HTTP header"),
        ('url = "https://a.example"\nheaders.X = {}', "headers.X: needs either env"),
        ('url = "http://a.example"\nheaders.X.env = "K"', "mcp.url: would carry the token"),
        ('command = ["s"]\n[[tools.files.rules]]\ntier = "Low"', "rules[0].match: missing"),
        ('command = ["s"]\n[[tools.files.rules]]\nmatch = "*"\nteir = "Low"', 'did you mean "tier"?'),
        ('command = ["s"]\n[tools.files.rules]\nmatch = "*"', "each under [[tools.NAME.rules]]"),
        ('command = ["s"]\ntools.a = { digest = "DIGEST", side_effect = "read" }', 'did you mean "READ"?'),
        ('command = ["s"]\ntools.a = { digest = "DIGEST", timeout = "soon" }', "mcp.tools.a.timeout: "),
    ],
)
def test_invalid_mcp_table_is_reported_with_its_key(load_toml, table, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load_toml("[tools.files.mcp]\n" + table.replace("DIGEST", "0" * 64))
