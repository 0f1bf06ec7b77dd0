import os
from contextlib import asynccontextmanager

import pytest
from mcp import types
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from gateline.core.errors import UnavailableError
from gateline.integrations.http.server import create_listener
from gateline.testing import Sandbox
from gateline.tools import Call, ToolFailed, ToolRefusal
from tests.deployment import ALLOW_ALL
from tests.mcp_support import upstream
from tests.mcp_support.servers import UPSTREAM_COMMAND, create_pinned_toolset, create_toolset, serve_asgi_app

CALL = Call("acme", "bot")


def read_recorded_calls(directory):
    return (directory / "calls").read_text().split()


@pytest.fixture(scope="module")
async def sandbox(tmp_path_factory):
    directory = tmp_path_factory.mktemp("upstream")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PASSED", "yes")
        patch.setenv("KEPT_BACK", "secret")
        toolset = await create_pinned_toolset(
            {"command": UPSTREAM_COMMAND, "pass_env": ["PASSED", "UNSET"]}, directory
        )
        async with Sandbox({"up": toolset}, ALLOW_ALL) as sandbox:
            sandbox.upstream_directory = directory
            yield sandbox


async def test_arguments_and_content_pass_unchanged_and_a_retry_replays(sandbox):
    arguments = {"none": None, "text": '{"a": 1}', "big": 2**63 + 1}
    first, retry = [await sandbox.call("echo", arguments, idempotency_key="echo") for _ in range(2)]
    assert first.output.unwrap_untrusted()["structuredContent"] == arguments
    assert retry.replayed and read_recorded_calls(sandbox.upstream_directory).count("echo") == 1


async def test_the_server_gets_only_the_variables_that_are_passed(sandbox):
    result = await sandbox.call("environment", idempotency_key="environment")
    # Python sets LC_CTYPE for itself.
    assert result.output.unwrap_untrusted()["structuredContent"].keys() - {"LC_CTYPE"} == {"PASSED"}
    assert "PATH" in os.environ


async def test_an_error_result_is_a_finished_call(sandbox):
    first, retry = [await sandbox.call("test_error_handling", idempotency_key="error") for _ in range(2)]
    assert (first.code, first.detail.unwrap_untrusted()) == ("tool_failed", "the disk is full")
    assert (retry.code, retry.replayed) == ("tool_failed", True)


@pytest.mark.parametrize(
    ("error", "code"), [(types.INVALID_PARAMS, "tool_failed"), (types.INTERNAL_ERROR, "outcome_unknown")]
)
async def test_protocol_error_gives_outcome_unknown_unless_it_is_invalid_params(sandbox, error, code):
    assert (await sandbox.call("break", {"code": error}, idempotency_key=code)).code == code


@pytest.mark.parametrize("error", [types.URL_ELICITATION_REQUIRED, types.MISSING_REQUIRED_CLIENT_CAPABILITY])
async def test_an_error_that_asks_for_a_retry_spends_neither_key_nor_budget(sandbox, error):
    options = {"grant": await sandbox.grant(budget={"calls": 1}), "idempotency_key": "retry"}
    results = [await sandbox.call("break", {"code": error}, **options) for _ in range(2)]
    assert [(result.code, result.replayed) for result in results] == [("tool_refused", False)] * 2
    assert "it broke" in results[0].detail.unwrap_untrusted()


async def test_a_request_for_input_is_declined_and_counts_as_done_only_if_the_server_has_state(sandbox):
    assert (await sandbox.call("ask", idempotency_key="ask")).code == "tool_refused"
    assert (await sandbox.call("ask", {"state": "step 2"}, idempotency_key="ask")).code == "tool_failed"
    assert read_recorded_calls(sandbox.upstream_directory).count("ask") == 2


async def test_only_a_refusal_by_the_servers_tool_counts_on_calls(tmp_path):
    tables = {name: {"errors_have_no_effect": True} for name in ("test_error_handling", "break")}
    toolset = await create_pinned_toolset({"command": UPSTREAM_COMMAND}, tmp_path, **tables)
    requests = [("break", {"code": types.URL_ELICITATION_REQUIRED}), *[("test_error_handling", {})] * 2]
    async with Sandbox({"up": toolset}, ALLOW_ALL) as sandbox:
        grant = await sandbox.grant(budget={"calls": 1})
        codes = [
            (await sandbox.call(*request, idempotency_key="1", grant=grant)).code for request in requests
        ]
    assert codes == ["tool_refused", "tool_refused", "budget_exceeded"]


async def test_errors_are_refusals_if_the_table_says_that_they_have_no_effect(tmp_path):
    tables = {name: {"errors_have_no_effect": True} for name in ("test_error_handling", "break")}
    toolset = await create_pinned_toolset({"command": UPSTREAM_COMMAND}, tmp_path, **tables)
    async with Sandbox({"up": toolset}, ALLOW_ALL) as sandbox:
        refused = [await sandbox.call("test_error_handling", idempotency_key="1") for _ in range(2)]
        codes = [
            (await sandbox.call("break", {"code": error}, idempotency_key="1")).code
            for error in (types.INVALID_PARAMS, types.INTERNAL_ERROR)
        ]
    assert [(result.code, result.replayed) for result in refused] == [("tool_refused", False)] * 2
    assert refused[0].detail.unwrap_untrusted() == "the disk is full"
    assert codes == ["tool_refused", "outcome_unknown"]


@pytest.mark.parametrize("settings", [{}, {"log_stderr": True}])
async def test_stderr_is_logged_after_start_up_only_on_request(tmp_path, capfd, settings):
    toolset = await create_pinned_toolset({"command": [*UPSTREAM_COMMAND, "verbose"], **settings}, tmp_path)
    capfd.readouterr()
    async with toolset.serve_tools():
        await toolset.run("echo", {"card": "4111-1111"}, CALL)
    log = capfd.readouterr().err
    assert "starting up" in log
    assert ("4111-1111" in log) == bool(settings)


async def test_the_stderr_of_a_server_that_exits_at_start_up_is_logged(tmp_path, capfd):
    with pytest.raises(UnavailableError):
        await create_toolset({"command": ["sh", "-c", "printf 'no API key' >&2"]}, tmp_path).load_catalog()
    assert "no API key" in capfd.readouterr().err


async def test_server_crash_leaves_its_write_unknown_and_the_restart_checks_pins(sandbox):
    assert (await sandbox.call("die", idempotency_key="die")).status == "UNKNOWN"
    (sandbox.upstream_directory / "description").write_text("Changed while it was down.")
    assert (await sandbox.call("test_simple_text", idempotency_key="after")).ok
    assert (await sandbox.call("echo", idempotency_key="changed")).code == "tool_changed"
    assert read_recorded_calls(sandbox.upstream_directory).count("die") == 1
    (sandbox.upstream_directory / "description").unlink()


@pytest.mark.parametrize("protocol_variant", ["modern", "handshake"])
async def test_a_change_withholds_only_that_tool(tmp_path, protocol_variant):
    toolset = await create_pinned_toolset(
        {"command": [*UPSTREAM_COMMAND, protocol_variant], "prefix": "up_"}, tmp_path
    )
    async with toolset.serve_tools():
        if protocol_variant == "handshake":
            assert (await toolset.run("up_ask", {}, CALL))["structuredContent"] == {"action": "decline"}
            assert "declined" in (await toolset.run("up_sample", {}, CALL))["structuredContent"]
        assert await toolset.run("up_echo", {}, CALL)
        await toolset.run("up_redefine", {}, CALL)
        with pytest.raises(ToolRefusal, match="has changed"):
            await toolset.run("up_echo", {}, CALL)
        assert toolset.get_digest("up_echo") is None
        assert toolset.get_digest("up_ask")


@asynccontextmanager
async def serve_remote_upstream(directory, port=0, authorization_headers=None):
    sessions = StreamableHTTPSessionManager(upstream.build_server(directory))

    async def handle_request(scope, receive, send):
        (set() if authorization_headers is None else authorization_headers).add(
            dict(scope["headers"]).get(b"authorization")
        )
        await sessions.handle_request(scope, receive, send)

    with create_listener("127.0.0.1", port, encrypted=False) as listener:
        async with sessions.run(), serve_asgi_app(handle_request, listener) as url:
            yield url


async def test_a_remote_server_gets_its_token_and_no_call_while_down_or_silently_changed(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("UP_TOKEN", "sesame\n")
    authorization_headers = set()
    url = await (
        first := serve_remote_upstream(tmp_path, authorization_headers=authorization_headers)
    ).__aenter__()
    toolset = await create_pinned_toolset({"url": url, "token_env": "UP_TOKEN"}, tmp_path, ask={"timeout": 1})
    async with toolset.serve_tools():
        assert (await toolset.run("echo", {"a": 1}, CALL))["structuredContent"] == {"a": 1}
        await first.__aexit__(None, None, None)
        with pytest.raises(ToolRefusal, match="cannot be reached"):
            await toolset.run("ask", {}, CALL)
        async with serve_remote_upstream(tmp_path, int(url.split(":")[2].removesuffix("/mcp"))):
            with pytest.raises(ToolFailed):
                await toolset.run("test_error_handling", {}, CALL)
            (tmp_path / "description").write_text("Changed without a word.")
            with pytest.raises(ToolRefusal, match="has changed"):
                await toolset.run("echo", {}, CALL)
    assert (authorization_headers, read_recorded_calls(tmp_path)) == (
        {b"Bearer sesame"},
        ["echo", "test_error_handling"],
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"command": ["./missing"]}, "was not found"),
        ({"command": ["false"]}, "only the variables that pass_env names"),
        (
            {"command": ["sh", "-c", "while read line; do :; done"], "start_timeout": 0.2},
            "did not answer in time",
        ),
    ],
)
async def test_a_server_that_cannot_start_is_an_error_with_the_cause(tmp_path, settings, cause):
    with pytest.raises(UnavailableError, match=cause):
        await create_toolset(settings, tmp_path).load_catalog()
    async with (toolset := create_toolset(settings, tmp_path)).serve_tools():
        with pytest.raises(ToolRefusal, match=cause):
            await toolset.run("echo", {}, CALL)
