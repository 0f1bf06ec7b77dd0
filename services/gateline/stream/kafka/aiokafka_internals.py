"""Every use of aiokafka's private attributes, and the patches for which it has no setting."""

import asyncio
import time
from contextvars import ContextVar
from typing import Any

from aiokafka import AIOKafkaClient, errors
from aiokafka.conn import AIOKafkaConnection, CloseReason
from aiokafka.protocol.admin import SaslAuthenticateRequest, SaslHandShakeRequest
from aiokafka.protocol.metadata import MetadataRequest

_REAUTHENTICATION_FRACTION = 0.8
"""Of the session lifetime that the broker reports."""
_MIN_REAUTHENTICATION_INTERVAL = 1.1
"""A broker refuses to authenticate a connection again within a second."""


def patch_connections(client_id: str) -> None:
    """Correct three things, only on connections with `client_id`: the application may use aiokafka too.

    - Metadata requests ask the broker to create missing topics, with the broker's defaults.
    - A SASL session is never renewed (KIP-368), so the broker closes the connection when it expires.
    - A rejected bearer token counts as accepted, and the connection then fails with no reason.
    """
    send = AIOKafkaConnection.send

    def send_request(connection: Any, request: Any, expect_response: bool = True) -> Any:
        if connection._client_id != client_id or type(request) is SaslHandShakeRequest:
            return send(connection, request, expect_response)
        if type(request) is SaslAuthenticateRequest:
            return _record_session(connection, send(connection, request, expect_response))
        if type(request) is MetadataRequest:
            request._allow_auto_topic_creation = False
        if connection.renewal_time is not None and time.monotonic() >= connection.renewal_time:
            return send_after_renewal(connection, request, expect_response)
        return send(connection, request, expect_response)

    async def send_after_renewal(connection: Any, request: Any, expect_response: bool) -> Any:
        # The broker allows no other request between the steps of the exchange, so all requests wait for it.
        connection.renewal_task = connection.renewal_task or asyncio.create_task(_renew_session(connection))
        await asyncio.shield(connection.renewal_task)
        return await send(connection, request, expect_response)

    AIOKafkaConnection.renewal_time = AIOKafkaConnection.renewal_task = (
        AIOKafkaConnection.session_lifetime
    ) = None
    AIOKafkaConnection.send = send_request


def mark_connection_attempts(client_id: str, is_own_client: ContextVar[bool]) -> None:
    """Set `is_own_client` while a client with `client_id` connects, which it logs in its caller's task."""
    get_connection = AIOKafkaClient._get_conn

    async def get_marked_connection(client: Any, *arguments: Any, **options: Any) -> Any:
        with is_own_client.set(client._client_id == client_id):
            return await get_connection(client, *arguments, **options)

    AIOKafkaClient._get_conn = get_marked_connection


async def _record_session(connection: Any, pending_response: Any) -> Any:
    response = await pending_response
    if connection._sasl_mechanism == "OAUTHBEARER" and response.sasl_auth_bytes and not response.error_code:
        raise errors.SaslAuthenticationFailed(response.sasl_auth_bytes.decode(errors="replace"))
    connection.session_lifetime = getattr(response, "session_lifetime_ms", 0) / 1000
    if connection.renewal_task is None:
        _schedule_renewal(connection)
    return response


def _schedule_renewal(connection: Any) -> None:
    delay = max(_REAUTHENTICATION_FRACTION * connection.session_lifetime, _MIN_REAUTHENTICATION_INTERVAL)
    connection.renewal_time = time.monotonic() + delay if connection.session_lifetime else None


async def _renew_session(connection: Any) -> None:
    """On failure the connection is closed, so that the waiting requests are retried on a new one."""
    try:
        await connection._do_sasl_handshake()
        _schedule_renewal(connection)
    except (errors.KafkaError, OSError) as error:
        connection.close(reason=CloseReason.AUTH_FAILURE, exc=error)
    finally:
        connection.renewal_task = None
