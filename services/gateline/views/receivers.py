"""The destinations of notifications. A URL is a secret, so it is never logged or stored."""

import asyncio
import hashlib
import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, ClassVar, override

import aiohttp
import orjson

from gateline.core import console_links
from gateline.core.contracts import FORMAT_VERSION
from gateline.core.errors import ConfigError, UnavailableError
from gateline.core.settings import Config, TenantSettings
from gateline.views.outbox import Notification, NotificationKind

logger = logging.getLogger("gateline.views")

MAX_DIGEST_LINES = 20
_WEBHOOK_TIMEOUT = aiohttp.ClientTimeout(total=10)
_KIND_LABELS: dict[NotificationKind, tuple[str, str]] = {
    "alert": ("alert", "alerts"),
    "outcome_unknown": ("unknown outcome", "unknown outcomes"),
    "parked": ("call waiting for approval", "calls waiting for approval"),
    "all_clear": ("alert cleared", "alerts cleared"),
}


class Receiver:
    kinds: ClassVar[Sequence[NotificationKind]] = tuple(_KIND_LABELS)
    accepts_digests: ClassVar[bool] = True

    def __init__(self, url: str, setting: str) -> None:
        self._url = url
        self.setting = setting
        """Names the receiver in logs."""
        self.id = _compute_receiver_id(url)

    async def send_notifications(self, tenant: str, batch: list[Notification], console_url: str) -> None:
        """Raises `UnavailableError` unless the receiver has accepted all of `batch`."""
        raise NotImplementedError


class WebhookReceiver(Receiver):
    """`alerts.webhook`. A program reads it, so each alert is one JSON document."""

    kinds = ("alert", "all_clear")
    accepts_digests = False

    @override
    async def send_notifications(self, tenant: str, batch: list[Notification], console_url: str) -> None:
        (notification,) = batch
        alert = notification["alert"]
        # Chat services display the `text` field.
        body = {"v": FORMAT_VERSION, **alert, "text": f"{tenant}: {notification['text']}"}
        body["url"] = f"{console_url}/{alert['link']}"
        key = f"{tenant}/{alert['id']}{'/cleared' if alert['cleared'] else ''}"
        headers = {"Content-Type": "application/json", "Idempotency-Key": key}
        try:
            async with (
                aiohttp.ClientSession(timeout=_WEBHOOK_TIMEOUT) as session,
                session.post(
                    self._url, data=orjson.dumps(body), headers=headers, allow_redirects=False
                ) as response,
            ):
                if response.status >= 300:
                    raise UnavailableError(f"status {response.status}")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UnavailableError(type(error).__name__) from None  # Its message contains the URL.


class AppriseReceiver(Receiver):
    def __init__(self, url: str, setting: str) -> None:
        super().__init__(url, setting)
        self._client = _create_apprise_client(url, setting)

    @override
    async def send_notifications(self, tenant: str, batch: list[Notification], console_url: str) -> None:
        title, body = format_message(tenant, batch, console_url)
        notify_type = "success" if all(item["kind"] == "all_clear" for item in batch) else "warning"
        if not await _run_in_own_thread(
            lambda: self._client.notify(body, title, notify_type, body_format="text")
        ):
            raise UnavailableError("the service is unreachable, or rejected the message")


class MisconfiguredReceiver(Receiver):
    """Accepts nothing, so that notifications stay in the outbox until the setting is corrected."""

    def __init__(self, setting: str, problem: str) -> None:
        super().__init__(setting, setting)
        self._problem = problem

    @override
    async def send_notifications(self, tenant: str, batch: list[Notification], console_url: str) -> None:
        raise UnavailableError(self._problem)


def format_message(tenant: str, batch: list[Notification], console_url: str) -> tuple[str, str]:
    """Return the title and the body. Alerts come first, so that a burst of parked calls cannot hide one."""
    counts = Counter(notification["kind"] for notification in batch)
    summary = ", ".join(
        f"{counts[kind]} {labels[counts[kind] > 1]}" for kind, labels in _KIND_LABELS.items() if counts[kind]
    )
    ordered = sorted(
        batch, key=lambda item: (item["kind"] == "parked", "alert" not in item, item["time"], item["id"])
    )
    lines = [f"{item['text']}\n{console_url}/{item['link']}" for item in ordered[:MAX_DIGEST_LINES]]
    if omitted := ordered[MAX_DIGEST_LINES:]:
        link = console_links.PIPELINE if "alert" in omitted[0] else console_links.INBOX
        lines.append(f"And {len(omitted)} more.\n{console_url}/{link}")
    return f"Gateline, {tenant}: {summary}", "\n\n".join(lines)


def create_receivers(config: Config) -> dict[str | None, list[Receiver]]:
    """Return the receivers by tenant. Those under None are for tenants that `config` does not list."""
    webhooks = [WebhookReceiver(config.alerts_webhook, "alerts.webhook")] if config.alerts_webhook else []
    receivers: dict[str | None, list[Receiver]] = {}
    for tenant, table, settings in _list_tenant_settings(config):
        receivers[tenant] = [*webhooks]
        if (variable := settings.notification_urls_env) and not os.environ.get(variable):
            setting, problem = f"{table}.notification_urls_env", f"the variable {variable} is not set"
            logger.error("%s: %s", setting, problem)
            receivers[tenant].append(MisconfiguredReceiver(setting, problem))
        for url, setting in _list_urls(table, settings).items():
            try:
                receivers[tenant].append(AppriseReceiver(url, setting))
            except ConfigError as error:
                logger.error("%s", error)
                receivers[tenant].append(MisconfiguredReceiver(setting, "the URL is invalid"))
    return receivers


def check_notification_urls(config: Config) -> None:
    """Raise `ConfigError` for a URL that Apprise cannot use."""
    for _, table, settings in _list_tenant_settings(config):
        for url, setting in _list_urls(table, settings).items():
            _create_apprise_client(url, setting)


def _list_tenant_settings(config: Config) -> list[tuple[str | None, str, TenantSettings]]:
    tenants = [(name, f"tenants.{name}", settings) for name, settings in config.tenants.items()]
    return [(None, "tenant_defaults", config.tenant_defaults), *tenants]


def _list_urls(table: str, settings: TenantSettings) -> dict[str, str]:
    """Map each URL to a description of where it is set."""
    sources = {
        "notification_urls": settings.notification_urls,
        "notification_urls_env": os.environ.get(settings.notification_urls_env or "", "").split(),
    }
    return {
        url: f"{table}.{key}, URL {number}"
        for key, urls in sources.items()
        for number, url in enumerate(urls, 1)
    }


def _create_apprise_client(url: str, setting: str) -> Any:
    # Their messages contain URLs.
    for name in ("apprise", "urllib3"):
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)
    # Apprise honors the proxy variables, which must not receive a request that is meant for this machine.
    exempt_hosts = (os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "").split(",")
    if exempt_hosts != ["*"]:
        hosts = dict.fromkeys([*filter(None, exempt_hosts), "localhost", "127.0.0.1", "::1"])
        os.environ["no_proxy"] = ",".join(hosts)
    import apprise  # Imported lazily, because it loads over a hundred plugins.

    asset = apprise.AppriseAsset(app_id="Gateline", app_desc="Gateline", async_mode=False)
    client, service = apprise.Apprise(asset=asset), apprise.Apprise.instantiate(url, asset)
    if service is None or not client.add(service):
        raise ConfigError(
            f"{setting}: not a valid Apprise URL, such as mailtos://USER:PASSWORD@HOST?to=ADDRESS,"
            " slack://TOKEN/CHANNEL or jsons://HOST/PATH"
        )
    return client


@cache
def _compute_receiver_id(url: str) -> str:
    """The id is stored and `url` may hold a weak password, so the hash is a slow one."""
    return hashlib.scrypt(url.encode(), salt=b"gateline.receiver", n=2**12, r=8, p=1, dklen=6).hex()


async def _run_in_own_thread[T](function: Callable[[], T]) -> T:
    """Receivers that hang would fill a shared pool."""
    executor = ThreadPoolExecutor(1, "notification")
    try:
        return await asyncio.get_running_loop().run_in_executor(executor, function)
    finally:
        executor.shutdown(wait=False)
