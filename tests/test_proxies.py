"""With a proxy in the environment, each HTTP client still sends its secret to loopback directly."""

import asyncio
import os
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import override

import pytest

from gateline.agent.model import ModelError, Request
from gateline.agent.providers.anthropic import AnthropicModel
from gateline.agent.providers.openai import OpenAIModel
from gateline.core.addresses import is_loopback_url
from gateline.core.errors import UnavailableError
from gateline.core.settings import OpaSettings
from gateline.engines.rego.remote import RemoteOpaServer
from gateline.tools.openapi.client import HttpClient
from gateline.tools.openapi.request import HttpRequest
from gateline.views.receivers import AppriseReceiver, WebhookReceiver
from tests.mcp_support.servers import create_toolset

SECRET = "sesame"


@contextmanager
def run_recording_server():
    """Responds with 401 to every request, and records its path and headers."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.requests.append(f"{self.path}\n{self.headers}")
            self.send_error(401)

        @override
        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with run_recording_server() as server:
        monkeypatch.setenv("HTTP_PROXY", server.url)
        yield server


async def call_mcp_server(url, monkeypatch):
    monkeypatch.setenv("UPSTREAM_TOKEN", SECRET)
    with pytest.raises(UnavailableError):
        await create_toolset({"url": url, "token_env": "UPSTREAM_TOKEN"}, None).fetch_listing()


async def call_rest_service(url, monkeypatch):
    client = HttpClient(url, None)
    request = HttpRequest("POST", "/orders", headers={"authorization": SECRET})
    async with client.send_request(request, connect_timeout=60) as response:
        assert response.status == 401
    await client.close()


async def call_opa(url, monkeypatch):
    server = RemoteOpaServer(OpaSettings(url, SECRET))
    with pytest.raises(UnavailableError):
        await server.send_request("POST", "data")
    await server.aclose()


async def post_alert(url, monkeypatch):
    alert = {"id": "1", "cleared": None, "link": "#pipeline"}
    notification = {"id": "1", "kind": "alert", "time": 0, "text": "At the cap.", "link": "", "alert": alert}
    receivers = [WebhookReceiver(f"{url}/{SECRET}", "webhook")]
    if is_loopback_url(url):
        monkeypatch.setenv("no_proxy", "")
        receivers.append(AppriseReceiver(f"{url.replace('http', 'json')}/{SECRET}", "apprise"))
    for receiver in receivers:
        with pytest.raises(UnavailableError):
            await receiver.send_notifications("acme", [notification], "")


async def call_openai(url, monkeypatch):
    with pytest.raises(ModelError):
        await OpenAIModel("model", base_url=url, api_key=SECRET).complete(Request("Be brief.", []))


async def call_anthropic(url, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", SECRET)
    monkeypatch.delenv("ANTHROPIC_AUTH_TOKEN", raising=False)
    with pytest.raises(ModelError):
        await AnthropicModel("model").complete(Request("Be brief.", []))


async def export_span(url, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", url)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", f"api-key={SECRET}")
    script = (
        "from gateline import telemetry; from opentelemetry import trace;"
        "telemetry.configure('test'); trace.get_tracer('test').start_span('span').end()"
    )
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", script)
    assert await process.wait() == 0


@pytest.mark.parametrize(
    "send_secret",
    [call_mcp_server, call_rest_service, call_opa, post_alert, call_openai, call_anthropic, export_span],
)
async def test_a_request_to_loopback_bypasses_the_proxy(proxy, monkeypatch, send_secret):
    with run_recording_server() as server:
        await send_secret(server.url, monkeypatch)
    assert proxy.requests == []
    assert SECRET in server.requests[0]


async def test_a_request_to_a_remote_mcp_server_uses_the_proxy(proxy):
    with pytest.raises(UnavailableError):
        await create_toolset({"url": "http://tools.invalid/mcp"}, None).fetch_listing()
    assert proxy.requests[0].startswith("http://tools.invalid/mcp")


async def test_a_request_to_a_remote_rest_service_uses_the_proxy(proxy, monkeypatch):
    await call_rest_service("http://shop.invalid/v1", monkeypatch)
    assert proxy.requests[0].startswith("http://shop.invalid/v1/orders")


def test_loopback_is_recognised_by_address_and_by_name():
    local = ["localhost", "LOCALHOST.:80", "a.localhost", "127.0.0.2:1", "[::1]:1", "[::ffff:127.0.0.1]"]
    remote = ["localhost.example", "127.0.0.1.example", "localhost@tools.example", "192.0.2.1"]
    assert [host for host in local + remote if is_loopback_url(f"http://{host}/")] == local
