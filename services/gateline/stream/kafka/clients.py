"""Helpers for aiokafka clients: connection options, start and stop with timeouts, and error translation."""

import asyncio
import contextlib
import inspect
import time
from collections.abc import Iterator
from typing import Any

from aiokafka import errors
from aiokafka.conn import create_conn, get_ip_port_afi
from aiokafka.helpers import create_ssl_context

from gateline.core.errors import ConfigError, CredentialError, UnavailableError
from gateline.core.settings import KafkaSettings
from gateline.stream.kafka import aiokafka_internals, outages
from gateline.stream.kafka.bearer_tokens import TokenError, get_token_provider, read_password

CLIENT_ID = "gateline"
REQUEST_TIMEOUT = 15.0
_CLIENT_ERRORS = (errors.KafkaError, errors.IllegalOperation, errors.IllegalStateError, TimeoutError)

aiokafka_internals.patch_connections(CLIENT_ID)
aiokafka_internals.mark_connection_attempts(CLIENT_ID, outages.is_own_client)
outages.filter_aiokafka_logs()


def build_connection_options(settings: KafkaSettings) -> dict[str, Any]:
    options: dict[str, Any] = {
        "bootstrap_servers": settings.bootstrap.replace(" ", "").split(","),
        "client_id": CLIENT_ID,
        "security_protocol": settings.security_protocol,
        "request_timeout_ms": int(REQUEST_TIMEOUT * 1000),
    }
    if settings.security_protocol.endswith("SSL"):
        try:
            options["ssl_context"] = create_ssl_context(
                cafile=settings.ca_file, certfile=settings.cert_file, keyfile=settings.key_file
            )
        except OSError as error:
            raise ConfigError(f"cannot load Kafka's ca_file, cert_file or key_file: {error}") from error
    if settings.uses_tokens:
        options["sasl_mechanism"] = "OAUTHBEARER"
        options["sasl_oauth_token_provider"] = get_token_provider(settings)
    elif settings.uses_sasl:
        if not settings.username or not (password := read_password(settings)):
            raise CredentialError("the Kafka settings use SASL, but `username` or `password` is empty")
        options["sasl_mechanism"] = settings.sasl_mechanism
        options["sasl_plain_username"] = settings.username
        options["sasl_plain_password"] = password
    return options


@contextlib.contextmanager
def translate_errors(*extra_error_types: type[Exception]) -> Iterator[None]:
    try:
        yield
    except (errors.TopicAuthorizationFailedError, errors.TransactionalIdAuthorizationFailed) as error:
        raise CredentialError(
            f"Kafka denied the operation: the credential lacks the permission, or has been retired ({error})"
        ) from error
    except (*_CLIENT_ERRORS, *extra_error_types) as error:
        raise UnavailableError(outages.describe_failure(error)) from error


async def refresh_metadata(client: Any, topics: list[str]) -> None:
    """Fetch metadata for `topics`. Raises on failure, so that an outage never looks like a missing topic."""
    for topic in topics:
        client.add_topic(topic)
    # The first response may belong to a request that was already in flight and did not include `topics`.
    for _ in range(2):
        if not await client.force_metadata_update():
            raise UnavailableError(outages.describe_failure(errors.KafkaConnectionError("no metadata")))
        if all(map(client.cluster.partitions_for_topic, topics)):
            return


async def stop_client(client: Any) -> None:
    """Stop `client`, waiting at most 2 s in case its broker is unreachable. Never raises."""
    stop_task = asyncio.ensure_future(client.stop())
    stop_task.add_done_callback(lambda task: task.cancelled() or task.exception())
    await asyncio.wait([stop_task], timeout=2)


async def start_client(client: Any, options: dict[str, Any]) -> None:
    start_time = time.monotonic()
    try:
        with translate_errors(), outages.is_own_client.set(True):
            async with asyncio.timeout(2 * REQUEST_TIMEOUT):
                await client.start()
    except BaseException as error:
        await stop_client(client)
        if isinstance(error.__cause__, errors.KafkaConnectionError | TimeoutError):
            if time.monotonic() - start_time >= REQUEST_TIMEOUT:  # A second attempt would wait as long.
                cause = await outages.describe_unreachable(options["bootstrap_servers"], TimeoutError())
                raise UnavailableError(cause) from None
            with outages.is_own_client.set(True):
                await _explain_refused_connection(options)
        raise


async def _explain_refused_connection(options: dict[str, Any]) -> None:
    """aiokafka raises one error for a wrong password and an unreachable broker. Connect to find which."""
    accepted_parameters = inspect.signature(create_conn).parameters
    host, port, _ = get_ip_port_afi(options["bootstrap_servers"][0])
    try:
        (
            await create_conn(host, port, **{k: v for k, v in options.items() if k in accepted_parameters})
        ).close()
    except errors.SaslAuthenticationFailed:
        raise CredentialError("Kafka does not accept this credential: it is wrong or retired") from None
    except TokenError as error:
        raise error.reason from None
    except (OSError, errors.KafkaError) as error:
        raise UnavailableError(
            await outages.describe_unreachable(options["bootstrap_servers"], error)
        ) from None
