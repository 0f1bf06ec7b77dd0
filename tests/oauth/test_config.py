import tomllib

import pytest

from gateline.client.operator.oauth import build_oauth_entries
from gateline.config import parse_config
from gateline.config.oauth import compare_console_url, list_missing_secrets
from gateline.core.errors import ConfigError
from gateline.runtime.process import build_toolset_environment
from tests.docs.test_guides import read_code_blocks
from tests.oauth.support import build_tables


def build_config(root, oauth=None, upstream=None, **identity):
    table = {"oauth": {"client_id": "gateline"} | (oauth or {})} | (
        upstream or {"url": "https://a.example/mcp"}
    )
    tables = build_tables({"notes": {"mcp": table}}, **identity)
    tables["identity"] = {name: value for name, value in tables["identity"].items() if value}
    return parse_config(tables, root)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"upstream": {"command": ["server"]}}, "no effect without url"),
        ({"upstream": {"url": "http://a.example/mcp"}}, "upstream's URL would carry secrets unencrypted"),
        (
            {"upstream": {"url": "https://a.example", "headers": {"Authorization": {"env": "A"}}}},
            "would replace",
        ),
        ({"oauth": {"issuer_url": "http://a.example"}}, "issuer_url would carry secrets unencrypted"),
        ({"oauth": {"token_url": "https://a.example/token"}}, "both authorization_url and token_url"),
        ({"oauth": {"client_secret": "x"}}, "client_secret_env"),
        ({"console_client_id": None}, "console_client_id"),
        ({"console_url": None}, "identity.console_url"),
    ],
)
def test_invalid_table_is_refused_by_its_key(tmp_path, arguments, expected):
    with pytest.raises(ConfigError, match=rf"tools\.notes\.mcp\.oauth.*{expected}"):
        build_config(tmp_path, **arguments)


def test_no_executor_inherits_a_client_secret(tmp_path):
    environment = build_toolset_environment(
        build_config(tmp_path, {"client_secret_env": "SHOP_SECRET"}), "notes"
    )
    assert "SHOP_SECRET" not in environment and "PATH" in environment


def test_unset_client_secret_is_a_warning(tmp_path, monkeypatch):
    config = build_config(tmp_path, {"client_secret_env": "SHOP_SECRET"})
    assert list_missing_secrets(config) == []
    monkeypatch.delenv("SHOP_SECRET")
    assert "notes: the variable SHOP_SECRET" in list_missing_secrets(config)[0]


@pytest.mark.parametrize(
    ("console_url", "warning_count"),
    [("http://127.0.0.1", 1), ("http://127.0.0.1:17691/", 0), ("https://gateline.example", 0)],
)
def test_loopback_console_url_that_is_not_served_is_a_warning(tmp_path, console_url, warning_count):
    config = build_config(tmp_path, console_url=console_url)
    assert len(compare_console_url(config, "http://127.0.0.1:17691")) == warning_count


def test_the_guides_examples_load(tmp_path):
    tables = tomllib.loads("".join(read_code_blocks("docs/guides/upstream-oauth.md", "toml")))
    entries = build_oauth_entries(parse_config(tables, tmp_path))
    assert {name: (entry["protocol"], entry["console_url"]) for name, entry in entries.items()} == {
        "notes": ("mcp", "https://gateline.example"),
        "shop": ("openapi", "https://gateline.example"),
    }
