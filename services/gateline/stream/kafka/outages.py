"""Names the cause of a failed Kafka request, and keeps aiokafka from logging every attempt."""

import asyncio
import logging
from contextvars import ContextVar

from aiokafka import errors
from aiokafka.conn import get_ip_port_afi

from gateline.config.disk_space import describe_full_disk
from gateline.core.addresses import is_loopback_url

PROBE_TIMEOUT = 3.0

is_own_client: ContextVar[bool] = ContextVar("is_own_client", default=False)
"""True while aiokafka works for Gateline, which raises or logs the cause itself. Its tasks inherit this."""

_CAUSES: list[tuple[type[Exception] | tuple[type[Exception], ...], str]] = [
    (errors.KafkaStorageError, "a Kafka broker cannot use its disk, which is full or has failed"),
    (
        (errors.NotEnoughReplicasError, errors.NotEnoughReplicasAfterAppendError),
        "too few Kafka brokers are in sync to accept a write",
    ),
    (
        (errors.UnknownTopicOrPartitionError, errors.LeaderNotAvailableError),
        "a Kafka topic has been deleted, or its brokers are down",
    ),
    ((errors.KafkaConnectionError, errors.NodeNotReadyError), "Kafka is stopped, frozen or unreachable"),
    ((TimeoutError, errors.RequestTimedOutError), "Kafka does not answer, so it is frozen or overloaded"),
]


def filter_aiokafka_logs() -> None:
    """The application's own aiokafka clients keep their log records."""
    for name in "aiokafka", "aiokafka.conn", "aiokafka.cluster":
        logging.getLogger(name).addFilter(lambda _: not is_own_client.get())


def describe_failure(error: BaseException) -> str:
    """After a timeout, the cause is the error of the last attempt, if there was one."""
    if full_disk := describe_full_disk():
        return f"Kafka is unavailable: {full_disk}"
    if isinstance(error, TimeoutError) and error.__cause__ and error.__cause__.__cause__:
        error = error.__cause__.__cause__
    cause = next((text for error_type, text in _CAUSES if isinstance(error, error_type)), None)
    return f"{cause or 'a Kafka request failed'} ({error if error.args else type(error).__name__})"


async def describe_unreachable(addresses: list[str], error: BaseException) -> str:
    """The kernel accepts connections for a frozen process, and refuses them for a stopped one."""
    servers = ",".join(addresses)
    if full_disk := describe_full_disk():
        return f"Kafka at {servers} is unavailable: {full_disk}"
    host, port, _ = get_ip_port_afi(addresses[0])
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(host, port), PROBE_TIMEOUT)
    except TimeoutError:
        return f"cannot reach Kafka at {servers}: the connection timed out. Check the address and the network"
    except OSError as connection_error:
        is_local = is_loopback_url(f"//{addresses[0]}")
        hint = "Is `gateline up` running?" if is_local else "Check the address, and that the brokers are up"
        return f"cannot reach Kafka at {servers} ({connection_error}). {hint}"
    writer.close()
    if isinstance(error, TimeoutError | errors.RequestTimedOutError):
        return f"Kafka at {servers} accepts connections but does not answer, so it is frozen or overloaded"
    if isinstance(error, errors.UnsupportedSaslMechanismError):
        return f"Kafka at {servers} does not accept this sasl_mechanism: set one that its listener enables"
    return (
        f"cannot reach Kafka at {servers} ({error}). The port is open, so unless the broker is starting,"
        " check the port, security_protocol and ca_file"
    )
