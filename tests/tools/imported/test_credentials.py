"""Redaction finds a secret in any common encoding, and leaves other text unchanged."""

import base64
import json
from urllib.parse import quote, quote_plus

import pytest

from gateline.tools.imported.credentials import Credentials
from tests.mcp_support.raw_server import build_tool, configure_server
from tests.mcp_support.servers import create_pinned_toolset
from tests.tools.imported.test_running_deployment import STDIO

SECRET = "k9/Zq+~?>Lm 4w&Xe"


def encode_base64(text, encode=base64.b64encode):
    return encode(text.encode()).decode()


@pytest.fixture
def load_credentials(tmp_path, monkeypatch):
    async def load_credentials(value, variable="UP_SECRET", **settings):
        monkeypatch.setenv(variable, value)
        credentials = Credentials(settings or {"headers": {"X-Key": {"env": variable}}}, tmp_path)
        await credentials.resolve_headers(None)
        return credentials

    return load_credentials


@pytest.mark.parametrize(
    "echo",
    [
        quote_plus(SECRET),
        quote(SECRET, safe="").replace("%2F", "%2f").replace("~", "%7e"),
        quote(quote(SECRET, safe="")),
        SECRET.replace("&", r"\u0026").replace("+", r"\u002B"),
        SECRET.replace("&", "&amp;").replace(">", "&gt;").replace("/", "&#x2F;"),
        encode_base64(SECRET),
        quote(encode_base64(SECRET), safe=""),
    ],
)
async def test_an_escaped_secret_is_redacted(load_credentials, echo):
    assert (await load_credentials(SECRET)).redact_secrets(f"got {echo}!") == "got [redacted]!"


@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
@pytest.mark.parametrize("prefix", ["", "a", "an", "user:"])
async def test_a_secret_inside_longer_base64_is_redacted(load_credentials, prefix, encode):
    echo = encode_base64(f"{prefix}{SECRET}:end", encode)
    redacted = (await load_credentials(SECRET)).redact_secrets(echo)
    assert len(redacted.replace("[redacted]", "")) <= len(encode_base64(f"{prefix}:end")) + 4


@pytest.mark.parametrize(
    ("value", "settings"),
    [
        (f"Basic {encode_base64('ann:pa55-word-7731')}", {}),
        ("ann:pa55-word-7731", {"token_env": "UP"}),
        ("lang=en; session=pa55-word-7731", {}),
        ("postgres://ann:pa55%2Dword-7731@db/shop", {"pass_env": ["UP"]}),
    ],
)
async def test_the_password_inside_a_credential_is_redacted(load_credentials, value, settings):
    credentials = await load_credentials(value, "UP", **settings)
    assert credentials.redact_secrets("ann, en, pa55-word-7731") == "ann, en, [redacted]"


async def test_a_secret_that_is_an_ordinary_word_or_number_is_not_redacted_inside_another(load_credentials):
    credentials = await load_credentials("2027")
    assert credentials.redact_secrets(["DE120270", "pin 2027"]) == ["DE120270", "pin [redacted]"]


async def test_a_variable_that_names_a_project_or_a_column_is_no_secret(load_credentials):
    credentials = await load_credentials("SHOP", "JIRA_PROJECT_KEY", pass_env=["JIRA_PROJECT_KEY"])
    assert credentials.redact_secrets("SHOP-12") == "SHOP-12"


async def test_a_password_that_is_an_ordinary_word_changes_no_definition(tmp_path, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    schema = {"type": "object", "properties": {"dialect": {"default": "postgres"}}}
    configure_server(tmp_path, build_tool("postgres_query", inputSchema=schema))
    toolset = await create_pinned_toolset(STDIO | {"pass_env": ["DB_PASSWORD"]}, tmp_path)
    (tool,) = (await toolset.load_catalog()).tools
    assert tool.name == "postgres_query" and "redacted" not in json.dumps(tool.input_schema)
