"""The `Upstream` for a `[tools.NAME.openapi]` table."""

import asyncio
import base64
import hashlib
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final, cast

import aiohttp
import orjson

from gateline.core import payloads
from gateline.core.catalog import ToolSpec
from gateline.core.errors import ConfigError
from gateline.core.limits import MAX_DETAIL_LENGTH, MAX_OUTPUT_BYTES
from gateline.tools.errors import ToolCrashed, ToolFailed, ToolRefusal
from gateline.tools.imported.upstream import (
    Definition,
    Listing,
    OversizedOutput,
    ToolRequest,
    UnauthorizedCall,
)
from gateline.tools.openapi.client import HttpClient, HttpResponseLost
from gateline.tools.openapi.request import HttpRequest, build_request
from gateline.tools.openapi.response import decode_body, find_outcome, read_content
from gateline.tools.openapi.styles import percent_encode
from gateline.tools.openapi.template import SAFE_METHODS, RequestTemplate, TokenBinding

_MAX_ERROR_BYTES: Final = 4 * MAX_DETAIL_LENGTH
_ALWAYS_INCLUDED_HEADERS: Final = ("location", "link")


class HttpErrorStatus(ToolCrashed):
    """The response's status does not tell whether the request took effect."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.detail = f"the service responded with HTTP {status}"


class OpenApiUpstream:
    is_live = False

    def __init__(self, settings: Mapping[str, Any], root: Path) -> None:
        self._settings, self._root = settings, root
        self._client = HttpClient(settings["base_url"], settings.get("ca_file"))

    async def list_definitions(self, headers: Mapping[str, str]) -> Listing:
        return await asyncio.to_thread(self._read_description)

    async def call_tool(self, request: ToolRequest) -> Any:
        template = cast(RequestTemplate, request.binding)
        http_request = build_request(
            template, request.arguments, allows_encoded_slashes=request.table.get("allow_slashes", False)
        )
        if (header := self._settings.get("idempotency_header")) and request.call.idempotency_key:
            http_request.headers[header.lower()] = _derive_idempotency_key(request)
        for name, value in (*request.trace_context.items(), *request.headers.items()):
            http_request.headers[name.lower()] = value
        if "oauth" not in self._settings and (
            "token_env" in self._settings or "token_file" in self._settings
        ):
            _move_token(http_request, template["token"])
        # Half of the call's timeout, because after the full timeout a WRITE's outcome would be unknown.
        connect_timeout = request.table.get("timeout", ToolSpec.timeout) / 2
        try:
            async with self._client.send_request(http_request, connect_timeout=connect_timeout) as response:
                request.call.function_started = True
                return await self._convert_response(request, response)
        except (HttpErrorStatus, HttpResponseLost) as error:
            if request.table["side_effect"] == "READ":
                request.call.function_started = True
                raise ToolFailed(str(error)) from None  # Unlike a crash, it shows its text to the caller.
            raise

    async def close(self) -> None:
        await self._client.close()

    def _read_description(self) -> Listing:
        try:  # An executor needs neither the parsers nor the description.
            from gateline.tools.openapi.document import OpenApiDocument
            from gateline.tools.openapi.operations import convert_operations
        except ModuleNotFoundError as error:
            raise ConfigError(
                f"an OpenAPI toolset needs {error.name}: pip install 'gateline[openapi]'"
            ) from None

        supplied_headers = [*self._settings.get("headers", ()), self._settings.get("idempotency_header", "")]
        operations, reasons = convert_operations(
            OpenApiDocument(self._root / self._settings["spec"]), self._settings["base_url"], supplied_headers
        )
        definitions = [
            Definition(
                name=name,
                description=operation.description,
                input_schema=operation.input_schema,
                side_effect="READ" if operation.request["method"] in SAFE_METHODS else "WRITE",
                binding=dict(operation.request),
            )
            for name, operation in operations.items()
        ]
        return Listing(definitions, reasons)

    async def _convert_response(self, request: ToolRequest, response: aiohttp.ClientResponse) -> Any:
        status = response.status
        outcome = find_outcome(status, request.table.get("statuses", {}), self._settings.get("statuses", {}))
        header_names = (*_ALWAYS_INCLUDED_HEADERS, *request.binding.get("response_headers", ()))
        headers = {
            name: ", ".join(values).encode(errors="replace").decode()
            for name in header_names
            if (values := response.headers.getall(name, ()))
        }
        output: dict[str, Any] = {"status": status} | ({"headers": headers} if headers else {})
        try:
            content = await read_content(
                response, MAX_OUTPUT_BYTES if outcome == "done" else _MAX_ERROR_BYTES
            )
        except aiohttp.ClientError as error:  # The status has already told the outcome.
            output["body_error"] = f"the body could not be read ({type(error).__name__})"
            if outcome == "done" and request.table["side_effect"] == "READ":
                raise ToolFailed(f"HTTP {status}: {output['body_error']}") from None
            content = b""
        if len(content) > MAX_OUTPUT_BYTES:
            return OversizedOutput(size=len(content), digest=payloads.compute_digest(content))
        if outcome == "done":
            return output | decode_body(response, content)
        location = f" to {headers['location']}" if "location" in headers else ""
        message = f"HTTP {status}{location}: {content.decode(errors='replace')}".removesuffix(": ")
        if outcome == "unknown":
            raise HttpErrorStatus(message, status)
        if outcome == "not_done" and status == 401:
            raise UnauthorizedCall(message)
        raise (ToolRefusal if outcome == "not_done" else ToolFailed)(message)


def _derive_idempotency_key(request: ToolRequest) -> str:
    """The service sees one client, so the value has the key's whole scope.

    It covers the arguments too: a refusal releases the key for others, which a service would reject under it.
    """
    call = request.call
    scope = [call.tenant, call.mode, request.name, call.idempotency_key, request.arguments]
    digest = hashlib.sha256(orjson.dumps(scope, option=orjson.OPT_SORT_KEYS)).digest()
    return str(uuid.UUID(bytes=digest[:16], version=4))  # Some services accept only this format.


def _move_token(request: HttpRequest, binding: TokenBinding) -> None:
    """Moves the token to where the description expects it."""
    token, name = request.headers.pop("authorization", "").removeprefix("Bearer "), binding.get("name", "")
    match binding["scheme"]:
        case "bearer":
            request.headers["authorization"] = f"Bearer {token}"
        case "basic":
            pair = token if ":" in token else f"{token}:"
            request.headers["authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        case "header":
            request.headers[name.lower()] = token
        case "query":
            request.query.append(f"{percent_encode(name)}={percent_encode(token)}")
        case "cookie":
            request.cookies.append(f"{name}={token}")
