"""Sends a call to the upstream with the access token of the call's person."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

import msgspec

from gateline.core.catalog import ToolSpec
from gateline.core.errors import GatelineError
from gateline.tools.call import AccessToken, Call
from gateline.tools.errors import AuthorizationRequired, ToolChanged, ToolRefusal, replace_error_text
from gateline.tools.imported.credentials import Credentials
from gateline.tools.imported.person_sessions import PersonSession, PersonSessionPool
from gateline.tools.imported.upstream import (
    CHANGED_DETAIL,
    Listing,
    ToolRequest,
    UnauthorizedCall,
    UnauthorizedListing,
)


class PersonCaller:
    def __init__(self, resource: str, sessions: PersonSessionPool, credentials: Credentials) -> None:
        self.resource, self.sessions, self._credentials = resource, sessions, credentials

    async def prefetch_token(self, call: Call, spec: ToolSpec) -> None:
        async with _refuse_on_failure(_compute_send_deadline(spec)):
            await _get_token(call, None)

    async def call_tool(self, request: ToolRequest, spec: ToolSpec) -> Any:
        """After a 401, which means that nothing ran, the call is sent once more with a refreshed token."""
        deadline, token = _compute_send_deadline(spec), None
        for _ in range(2):
            async with _refuse_on_failure(deadline):
                token = await _get_token(request.call, token)
            try:
                return await self._send_request(request, spec, token, deadline)
            except UnauthorizedCall:
                request.call.function_started = False
        raise AuthorizationRequired

    async def _send_request(
        self, request: ToolRequest, spec: ToolSpec, token: AccessToken, deadline: float
    ) -> Any:
        with self.sessions.use_session(token) as session:
            redact_tokens = session.add_token(token.value)
            try:
                async with _refuse_on_failure(deadline):
                    headers = await self._credentials.resolve_headers(token.value)
                    if session.upstream.is_live:
                        await self._check_definition(session, headers, spec, redact_tokens)
                output = await session.upstream.call_tool(replace(request, headers=headers))
            except Exception as error:
                text = redact_tokens(self._credentials.redact_secrets(str(error)))
                if text == str(error) or isinstance(error, UnauthorizedCall):
                    raise
                redacted_error = replace_error_text(error, text)
            else:
                return redact_tokens(self._credentials.redact_secrets(output))
        raise redacted_error  # Outside `except`, so that the original error is not chained to it.

    async def _check_definition(
        self,
        session: PersonSession,
        headers: Mapping[str, str],
        spec: ToolSpec,
        redact_tokens: Callable[[Any], Any],
    ) -> None:
        """An upstream may list other tools for each person, so each person's own listing is compared."""

        def redact_listing(listing: Listing) -> Listing:
            redacted = redact_tokens(self._credentials.redact_definitions(msgspec.to_builtins(listing)))
            return msgspec.convert(redacted, Listing)

        digests = await session.fetch_digests(headers, redact_listing)
        if spec.imported is None or digests.get(spec.imported["name"]) != spec.imported["digest"]:
            raise ToolChanged(CHANGED_DETAIL)


def _compute_send_deadline(spec: ToolSpec) -> float:
    """Half of the call's timeout, because after the full timeout a WRITE's outcome would be unknown."""
    return asyncio.get_running_loop().time() + spec.timeout / 2


async def _get_token(call: Call, rejected_token: AccessToken | None) -> AccessToken:
    source = call.token_source
    assert source is not None, "the toolset refuses a call that has none"
    if source.token is None or source.token == rejected_token:
        source.token = await source.fetch_token(rejected_token.value if rejected_token else None)
    return source.token


@asynccontextmanager
async def _refuse_on_failure(deadline: float) -> AsyncIterator[None]:
    """For the steps before the call is sent."""
    try:
        async with asyncio.timeout_at(deadline):
            yield
    except TimeoutError:
        raise ToolRefusal(
            "the call was not sent: the upstream, its token endpoint or the oauth stage is not answering"
        ) from None
    except ToolRefusal:
        raise
    except UnauthorizedListing:
        raise UnauthorizedCall from None
    except GatelineError as error:
        raise ToolRefusal(f"the call was not sent: {error}") from None
