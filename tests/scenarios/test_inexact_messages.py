"""`gateline mcp` refuses a call whose values parsing would change, on either transport."""

import asyncio
import json
import subprocess

import httpx2
import pytest

from tests.integrations.mcp.test_http import HEADERS, INITIALIZE_PARAMS
from tests.scenarios.test_mcp import COMMAND, deployment, run_http_server  # noqa: F401

INITIALIZE = json.dumps({"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": INITIALIZE_PARAMS})
INITIALIZED = json.dumps({"jsonrpc": "2.0", "method": "notifications/initialized"})
CALLS = [
    f'{{"jsonrpc":"2.0","id":{index},"method":"tools/call",'
    f'"params":{{"name":"write_file","arguments":{text}}}}}'
    for index, text in enumerate(['{"text":"A","text":"B"}', '{"text":"A","config":12345678901234567.89}'], 1)
]
OVERSIZED_VALUES = {
    "9" * 5000: "5,000 digits; the limit is 64 bits",
    "[" * 300 + "]" * 300: "levels deep; the limit is 64",
    "[" * 100_000 + "]" * 100_000: "levels deep; the limit is 64",
}
CALL_TEMPLATE = (
    '{"jsonrpc":"2.0","method":"tools/call","params":{"name":"write_file","arguments":{"text":%s}},"id":%d}'
)
CALLS += [CALL_TEMPLATE % (value, index) for index, value in enumerate(OVERSIZED_VALUES, 3)]


def check_responses(responses):
    responses = {response["id"]: response for response in responses}
    for index, expected in enumerate(OVERSIZED_VALUES.values(), 3):
        result = responses[index]["result"]
        assert (result["isError"], result["_meta"]["gateline/result"]["code"]) == (True, "too_large")
        assert expected in result["content"][0]["text"]
    errors = {index: responses[index]["error"] for index in (1, 2)}
    assert "same key twice" in errors[1]["message"]
    assert "lose digits" in errors[2]["message"]


@pytest.mark.parametrize("source", ["pipe", "file"])
async def test_inexact_call_over_stdio_is_refused(deployment, tmp_path, source):  # noqa: F811
    file = tmp_path / "requests"
    file.write_text("\n".join([INITIALIZE, INITIALIZED, *CALLS, ""]))
    with file.open("rb") as requests:
        stdin = subprocess.PIPE if source == "pipe" else requests
        process = await asyncio.create_subprocess_exec(
            *COMMAND, env=deployment.env, stdin=stdin, stdout=subprocess.PIPE
        )
        output, _ = await process.communicate(file.read_bytes() if source == "pipe" else None)
    check_responses(map(json.loads, output.splitlines()))
    assert deployment.file_tools.written == []


async def test_inexact_call_over_http_is_refused(deployment):  # noqa: F811
    async with run_http_server(deployment.env) as (url, token), httpx2.AsyncClient(trust_env=False) as http:
        http.headers.update(
            HEADERS | {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        )
        http.headers["mcp-session-id"] = (await http.post(url, content=INITIALIZE)).headers["mcp-session-id"]
        await http.post(url, content=INITIALIZED)
        check_responses([(await http.post(url, content=call)).json() for call in CALLS])
        response = await http.post(url, content=CALL_TEMPLATE % (json.dumps("x" * 5 * 2**20), 9))
        assert "bytes; the limit is 4,194,304" in response.json()["result"]["content"][0]["text"]
    assert deployment.file_tools.written == []
