"""Notifications from a real journal, to a real mail server and to a webhook."""

import asyncio
import logging
import socket
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import orjson
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from gateline.config import parse_config
from gateline.core.errors import ConfigError
from gateline.runtime.process import build_toolset_environment
from gateline.testing import Sandbox
from gateline.views.notification_config import NotificationConfig
from gateline.views.notifier import MAX_DIGEST_DELAY_MS, QUIET_PERIOD_MS
from gateline.views.receivers import MAX_DIGEST_LINES, check_notification_urls
from gateline.views.tenant import TenantView
from tests.deployment import wait_until
from tests.integrations.http.support import PAYMENT_POLICY, create_payment_tools
from tests.programs import find_or_install

SECRET, PARKED_COUNT = "sesame", MAX_DIGEST_LINES + 5


@pytest.fixture(scope="module")
async def journal():
    """A burst of parked calls, and an unknown outcome."""
    async with Sandbox(create_payment_tools([]), PAYMENT_POLICY) as sandbox:
        grant = await sandbox.grant(on_behalf_of="carol")
        for number, (payee, amount) in enumerate([*[("Müller", 900)] * PARKED_COUNT, ("flaky", 1)]):
            arguments = {"payee": payee, "amount": amount}
            await sandbox.call("send_payment", arguments, grant=grant, idempotency_key=str(number))
        await sandbox.wait_until_idle()
        with pytest.raises(ConfigError, match="notification_urls: set it in gateline"):
            await sandbox.operator.create_tenant("initech", notification_urls=["json://127.0.0.1/"])
        return [event for event in await sandbox.read_journal() if event["tenant"] == "acme"]


@pytest.fixture
async def mail_server(tmp_path):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        smtp, http = (f"127.0.0.1:{listener.getsockname()[1]}" for listener in sockets)
    options = ["--smtp", smtp, "--listen", http, "--database", tmp_path / "mail.db"]
    options += ["--disable-version-check", "--smtp-disable-rdns", "--quiet"]
    process = subprocess.Popen([find_or_install("mailpit"), *options])
    async with httpx.AsyncClient(base_url=f"http://{http}/api/v1", trust_env=False) as client:

        async def read_messages():
            summaries = (await client.get("messages")).json()["messages"]
            return [(await client.get(f"message/{summary['ID']}")).json() for summary in summaries]

        async def is_listening():
            try:
                socket.create_connection(smtp.split(":")).close()
                return await client.get("messages")
            except OSError, httpx.TransportError:
                return None

        try:
            await wait_until(is_listening)
            url = f"mailto://{smtp}?from=gateline@example.com&to=ops@example.com"
            yield SimpleNamespace(url=url, read_messages=read_messages)
        finally:
            process.kill()
            process.wait()


@pytest.fixture
async def webhook():
    """It responds with `status`, after `release_event` is set."""
    state = SimpleNamespace(bodies=[], status=200, release_event=asyncio.Event())

    async def handle_request(request):
        body = await request.json()
        await state.release_event.wait()
        state.bodies.append(body)
        return web.Response(status=state.status, text=request.path)

    (application := web.Application()).router.add_post(f"/{SECRET}", handle_request)
    async with TestServer(application, host="127.0.0.1") as server:
        state.url = f"json://127.0.0.1:{server.port}/{SECRET}"
        yield state
        state.release_event.set()


@pytest.fixture
def create_notifier(tmp_path, monkeypatch, mail_server, webhook):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("ACME_URLS", webhook.url)
    (file := tmp_path / "gateline.toml").write_text(
        'alerts.console_url = "https://gateline.example"\n'
        f'[tenants.acme]\nnotification_urls = ["{mail_server.url}"]\nnotification_urls_env = "ACME_URLS"\n'
    )
    return lambda: NotificationConfig(file).notifier


def build_view(journal):
    (view := TenantView("acme")).announces_calls = True
    view.apply_events(journal, 0, journal[-1]["time"], journal[-1]["time"])
    return view


def start_deliveries(notifier, view, *monotonic_times):
    outboxes = [("acme", view.outbox)]
    return [task for time in monotonic_times for task in notifier.start_deliveries(outboxes, view.time, time)]


async def test_a_burst_becomes_one_mail_without_content_while_another_receiver_hangs(
    journal, create_notifier, mail_server, webhook
):
    notifier, view = create_notifier(), build_view(journal)
    assert notifier.has_call_receivers("acme") and not notifier.has_call_receivers("globex")
    assert not start_deliveries(notifier, view, 0)
    mail_task, webhook_task = start_deliveries(notifier, view, QUIET_PERIOD_MS)
    await mail_task
    (message,) = await mail_server.read_messages()
    assert not webhook_task.done()
    assert (
        message["Subject"] == f"Gateline, acme: 1 unknown outcome, {PARKED_COUNT} calls waiting for approval"
    )
    assert f"https://gateline.example/#inbox/{journal[-1]['call']}" in message["Text"]
    assert "And 6 more." in message["Text"]
    assert not any(text in message["Text"] for text in ("Müller", "flaky", "carol"))
    webhook.release_event.set()
    await webhook_task
    assert [body["title"] for body in webhook.bodies] == [message["Subject"]]
    assert not start_deliveries(notifier, view, MAX_DIGEST_DELAY_MS, 2 * MAX_DIGEST_DELAY_MS)
    assert not view.outbox.list_notifications()


async def test_a_failed_delivery_is_repeated_after_a_restart_and_no_log_or_row_has_the_url(
    journal, create_notifier, mail_server, webhook, caplog
):
    caplog.set_level(logging.ERROR, "aiohttp.access")  # The receiver's own log.
    caplog.set_level(logging.DEBUG)
    webhook.status, view = 503, build_view(journal)
    webhook.release_event.set()
    await asyncio.gather(*start_deliveries(create_notifier(), view, 0, QUIET_PERIOD_MS))
    assert "tenants.acme.notification_urls_env, URL 1" in caplog.text
    saved_rows = {row: orjson.dumps(view.serialize_row(row)) for row in view.changed_rows}
    webhook.status, restored = 200, TenantView("acme")
    for row, value in saved_rows.items():
        restored.restore_row(row, orjson.loads(value))
    await asyncio.gather(*start_deliveries(create_notifier(), restored, 0, QUIET_PERIOD_MS))
    assert len(await mail_server.read_messages()) == 1
    assert len(webhook.bodies) == 2 and webhook.bodies[0] == webhook.bodies[1]
    assert SECRET not in caplog.text + str(saved_rows)


def test_an_invalid_url_is_named_by_its_position_and_an_executor_does_not_get_the_variable(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("ACME_URLS", f"json://127.0.0.1/ unknown://{SECRET}")
    tables = {"tools": {"desk": "a:b"}, "tenants": {"acme": {"notification_urls_env": "ACME_URLS"}}}
    config = parse_config(tables, tmp_path)
    with pytest.raises(ConfigError, match=r"acme\.notification_urls_env, URL 2") as error:
        check_notification_urls(config)
    assert SECRET not in str(error.value)
    assert "ACME_URLS" not in build_toolset_environment(config, "desk")


async def test_a_restart_without_the_url_variable_keeps_the_notifications(
    journal, create_notifier, webhook, monkeypatch
):
    view = build_view(journal)
    webhook.release_event.set()
    with monkeypatch.context() as patch:
        patch.delenv("ACME_URLS")
        notifier = create_notifier()
        for time in (0, QUIET_PERIOD_MS, 2 * QUIET_PERIOD_MS):
            await asyncio.gather(*start_deliveries(notifier, view, time))
    await asyncio.gather(*start_deliveries(create_notifier(), view, 0, QUIET_PERIOD_MS))
    assert len(webhook.bodies) == 1
