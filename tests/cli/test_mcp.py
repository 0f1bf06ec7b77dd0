import asyncio
import json
import ssl
import sys

import httpx
import pytest

from tests.certificates import write_self_signed_certificate

pytest_plugins = ["tests.wire.bank"]

TOKEN = "a-token-for-tests-only"
INITIALIZE_PARAMS = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "t", "version": "1"},
}


@pytest.fixture
def pem_file(tmp_path):
    return write_self_signed_certificate(tmp_path / "localhost.pem")


@pytest.mark.parametrize("command", ["serve", "mcp"])
@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--host 0.0.0.0", "in the clear"),
        ("--host 0.0.0.0 --url http://tools.example", "in the clear"),
        ("--url https://tools.example/?query", "a scheme and a host"),
        ("--tls-key key.pem", "needs --tls-cert"),
        ("--tls-cert missing.pem", "cannot load --tls-cert"),
    ],
)
async def test_neither_server_starts_on_an_unsafe_or_invalid_address(
    gateline, bank, monkeypatch, command, options, expected_message
):
    monkeypatch.setattr("gateline.runtime.process.create_stop_event", asyncio.Event)  # It runs in a thread.
    monkeypatch.setattr("gateline.runtime.gc_tuning.reduce_gc_frequency", lambda: None)
    mcp_options = ["--http", "--tenant=acme", "--grant", await bank.grant()] if command == "mcp" else []
    assert (
        expected_message
        in (await gateline(command, *mcp_options, "--port=0", *options.split(), fails=True)).stderr
    )


async def test_mcp_serves_with_tls_until_it_is_stopped(bank, pem_file):
    options = "--http", "--port=0", "--tenant=acme", "--tls-cert", pem_file, "--tls-key", pem_file, "--json"
    env = {
        "GATELINE_HOME": str(bank.data_directory),
        "GATELINE_GRANT": await bank.grant(),
        "GATELINE_MCP_TOKEN": TOKEN,
    }
    server_process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "gateline", "mcp", *options, env=env, stdout=asyncio.subprocess.PIPE
    )
    try:
        url = httpx.URL(json.loads(await server_process.stdout.readline())["url"])
        assert url.scheme == "https"
        ssl_context = ssl.create_default_context(cafile=pem_file)
        async with httpx.AsyncClient(verify=ssl_context, timeout=60, trust_env=False) as http:
            response = await http.post(
                url.copy_with(host="localhost"),
                json={"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": INITIALIZE_PARAMS},
                headers={"Authorization": f"Bearer {TOKEN}", "Accept": "application/json, text/event-stream"},
            )
        assert response.json()["result"]["serverInfo"]["name"] == "gateline"
    finally:
        server_process.terminate()
        assert await server_process.wait() == 0
