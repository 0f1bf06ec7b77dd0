"""Answers executors' requests for access tokens. Concurrent requests share one refresh."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import orjson

from gateline.core.contracts import FORMAT_VERSION
from gateline.core.oauth_protocol import (
    TOKEN_RESPONSE_TOPIC,
    TokenAnswer,
    TokenPermit,
    TokenRequest,
    TokenResponse,
    compute_token_digest,
    encrypt_answer,
)
from gateline.stages.common.context import StageContext
from gateline.stages.oauth.client import InvalidGrantError, Tokens
from gateline.stages.oauth.http import OAuthError
from gateline.stages.oauth.operations import OperationRunner
from gateline.stages.oauth.store import Authorization, Connection, ConnectionKey, TokenStore
from gateline.stream.state import ExpiringEntry

logger = logging.getLogger("gateline.oauth")

_SLOW_REFRESH_MS = 1500
_MAX_SLOW_WAITERS = 8
"""Each waiting call occupies a worker of the executor, which other people's calls need."""
_MAX_WAITERS = 10_000


class StoredPermit(ExpiringEntry):
    """The state entry `permit/TENANT/TOOLSET/REF`."""

    pseudonym: str


@dataclass
class _Refresh:
    connection_id: str
    version: int
    authorization: Authorization
    start_time: int
    waiters: dict[str, TokenRequest] = field(default_factory=dict)


class AccessTokenService:
    def __init__(self, operations: OperationRunner) -> None:
        self._operations = operations
        self._refreshes: dict[str, _Refresh] = {}
        """By connection id. An entry is valid only while its operation exists."""

    def store_permit(self, permit: TokenPermit, context: StageContext) -> None:
        state_key = _format_permit_key(permit.tenant, permit.toolset, permit.ref)
        context.state.put_expiring(state_key, StoredPermit(permit.until, permit.pseudonym))

    def handle_request(self, request: TokenRequest, toolset: str, context: StageContext) -> None:
        state_key = _format_permit_key(request.tenant, toolset, request.ref)
        if (permit := context.state.load_unexpired(state_key, StoredPermit, context.now)) is None:
            if not context.processor_context.progress.postpone_message():
                _publish_answer(request, {"error": "it is not an open call of a signed-in person"}, context)
            return None
        key, store = ConnectionKey(request.tenant, permit.pseudonym, toolset), TokenStore(context)
        if (stored := store.load_connection(key)) is None:
            return _publish_answer(request, {}, context)
        connection, authorization = stored
        is_valid = _is_token_valid(*stored, request, context.now)
        is_due = connection.refresh_time is not None and context.now >= connection.refresh_time
        if connection.id in self._operations or (
            authorization.tokens.refresh_token and (is_due or not is_valid)
        ):
            return self._wait_for_refresh(request, key, *stored, context)
        if not is_valid:
            store.remove_connection(key, "expired")
        return _publish_answer(request, _build_answer(*stored) if is_valid else {}, context)

    def _wait_for_refresh(
        self,
        request: TokenRequest,
        key: ConnectionKey,
        connection: Connection,
        authorization: Authorization,
        context: StageContext,
    ) -> None:
        if connection.id not in self._operations:
            self._refreshes[connection.id] = _Refresh(
                connection.id, connection.version, authorization, context.now
            )
            self._operations.add_operation(
                connection.id,
                partial(authorization.client.refresh_tokens, authorization.tokens.refresh_token or ""),
                partial(self._apply_refresh, key, self._refreshes[connection.id]),
            )
        if (refresh := self._refreshes.get(connection.id)) is None:
            return  # Its result was rolled back and is applied again. The executor repeats the request.
        is_slow = context.now - refresh.start_time >= _SLOW_REFRESH_MS
        if is_slow and _is_token_valid(connection, authorization, request, context.now):
            refresh.waiters.pop(request.id, None)
            _publish_answer(request, _build_answer(connection, authorization), context)
            return
        refresh.waiters[request.id] = request
        while len(refresh.waiters) > (_MAX_SLOW_WAITERS if is_slow else _MAX_WAITERS):
            answer = TokenAnswer(error="the authorization server is slow to refresh the token")
            _publish_answer(refresh.waiters.popitem()[1], answer, context)

    def _apply_refresh(
        self, key: ConnectionKey, refresh: _Refresh, result: Tokens | OAuthError, context: StageContext
    ) -> None:
        self._refreshes.pop(refresh.connection_id, None)
        store = TokenStore(context)
        stored = store.load_connection(key)
        if stored and (stored[0].id, stored[0].version) == (refresh.connection_id, refresh.version):
            if isinstance(result, Tokens):
                stored = stored[0], Authorization(refresh.authorization.client, result)
                stored[0].version += 1
                stored[0].set_lifetime(refresh.start_time, result.expires_in)
                store.save_connection(key, *stored)
            elif isinstance(result, InvalidGrantError):
                store.remove_connection(key, "expired")
                stored = None
            else:
                logger.warning("a token of toolset %s could not be refreshed: %s", key.toolset, result)
        elif isinstance(result, Tokens) and stored is None:  # It was removed during the request.
            store.schedule_revocation(Authorization(refresh.authorization.client, result))
        for request in refresh.waiters.values():
            answer = _build_answer(*stored) if stored else TokenAnswer()
            if (
                stored
                and isinstance(result, OAuthError)
                and not _is_token_valid(*stored, request, context.now)
            ):
                answer = TokenAnswer(error=f"the token could not be refreshed: {result}")
            _publish_answer(request, answer, context)


def _format_permit_key(tenant: str, toolset: str, ref: str) -> str:
    return f"permit/{tenant}/{toolset}/{ref}"


def _is_token_valid(
    connection: Connection, authorization: Authorization, request: TokenRequest, now: int
) -> bool:
    is_rejected = request.rejected_digest == compute_token_digest(authorization.tokens.access_token)
    return not is_rejected and not connection.is_expired(now)


def _build_answer(connection: Connection, authorization: Authorization) -> TokenAnswer:
    return TokenAnswer(access_token=authorization.tokens.access_token, connection_id=connection.id)


def _publish_answer(request: TokenRequest, answer: TokenAnswer, context: StageContext) -> None:
    with suppress(ValueError):  # An unmodified executor sends a usable key.
        value = orjson.dumps(
            TokenResponse(v=FORMAT_VERSION, answer=encrypt_answer(answer, request.public_key))
        )
        context.processor_context.publish_shared_record(TOKEN_RESPONSE_TOPIC, request.id.encode(), value)
        context.processor_context.output_bytes += len(value)
