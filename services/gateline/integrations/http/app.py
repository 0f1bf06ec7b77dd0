"""Builds the FastAPI application and maps every error to one JSON format."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, override

from fastapi import Depends, FastAPI, Request, Response
from fastapi.dependencies.utils import get_flat_params
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateline.client.approver import VerdictError
from gateline.client.confirmation import ConfirmationError
from gateline.client.gateway import GrantRefused
from gateline.core.errors import (
    CredentialError,
    GatelineError,
    GrantScopeError,
    NotFoundError,
    UnavailableError,
)
from gateline.integrations.http import approvals, audit, calls, figures, grants, json_io, monitoring
from gateline.integrations.http.callers import CallerRegistry, ForbiddenError
from gateline.integrations.http.indexes import IndexRegistry
from gateline.integrations.identity.errors import AccessDeniedError

_STATUS_BY_ERROR_TYPE: dict[type[Exception], tuple[int, str]] = {
    CredentialError: (401, "The credential is missing, unknown or retired."),
    ForbiddenError: (403, "The credential has another role, or the grant is refused."),
    GrantScopeError: (403, "The credential has another role, or the grant is refused."),
    AccessDeniedError: (403, "The credential has another role, or the grant is refused."),
    GrantRefused: (403, "The credential has another role, or the grant is refused."),
    NotFoundError: (404, "The resource does not exist for this tenant."),
    VerdictError: (409, "The request is closed, or the verdict or confirmation changed nothing."),
    ConfirmationError: (409, "The request is closed, or the verdict or confirmation changed nothing."),
    json_io.BodyTooLargeError: (413, "The body is over its limit."),
    json_io.MediaTypeError: (415, "The body is not JSON."),
    UnavailableError: (503, "Kafka or a stage is unavailable."),
    Exception: (422, "The request is not well formed."),
}
_SECURITY_HEADERS = [
    (b"cache-control", b"no-store"),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cross-origin-opener-policy", b"same-origin"),
    (
        b"content-security-policy",
        b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        b"require-trusted-types-for 'script'; trusted-types 'none'",
    ),
]


class Problem(BaseModel):
    error: str
    kind: str


class _GatelineApi(FastAPI):
    @override
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        _name_request_schemas(document)
        scheme = {"type": "http", "scheme": "bearer", "description": "The `secret` of a tenant's credential."}
        document["components"]["securitySchemes"] = {"credential": scheme}
        return document | {"security": [{"credential": []}]}


def _name_request_schemas(document: dict[str, Any]) -> None:
    """Moves the schemas of `describe_request` to `components`, so that generators give their types names."""
    schemas = document["components"]["schemas"]
    for path_item in document["paths"].values():
        for operation in path_item.values():
            for media in operation.get("requestBody", {}).get("content", {}).values():
                if title := media["schema"].get("title"):
                    schemas[title] = media["schema"]
                    media["schema"] = {"$ref": f"#/components/schemas/{title}"}


def create_app(
    callers: CallerRegistry, context: Mapping[str, Any] | None = None, index_directory: Path | None = None
) -> FastAPI:
    """Builds the app. `context` is merged into every call's policy context, overriding the caller's keys."""

    @asynccontextmanager
    async def run_lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with aclosing(callers):
            tasks = [
                *map(asyncio.create_task, (callers.watch_directory(), app.state.indexes.follow_chains()))
            ]
            yield
            for task in tasks:
                task.cancel()

    app = _GatelineApi(
        title="Gateline",
        summary="The model proposes, deterministic code decides.",
        version=version("gateline"),
        lifespan=run_lifespan,
        responses={
            status: {"model": Problem, "description": description}
            for status, description in _STATUS_BY_ERROR_TYPE.values()
        },
        # A route's `name` is public: it is the operation id and the `route` metric label.
        generate_unique_id_function=lambda route: route.name,
        redirect_slashes=False,
        dependencies=[Depends(_check_query_parameters)],
        openapi_url=None,  # FastAPI's own route would skip `dependencies`.
        # These two pages would load their scripts from the internet.
        docs_url=None,
        redoc_url=None,
    )
    app.state.callers, app.state.context = callers, dict(context or {})
    app.state.indexes = IndexRegistry(callers, index_directory)
    app.state.traffic = defaultdict(monitoring.RequestMetrics)
    for routes in (calls, grants, approvals, audit, figures, monitoring):
        app.include_router(routes.router)
    app.add_api_route("/openapi.json", _get_openapi_document, include_in_schema=False)
    for error_type in (GatelineError, HTTPException, RequestValidationError, ClientDisconnect):
        app.add_exception_handler(error_type, _handle_error)
    app.add_middleware(_ResponseMiddleware, traffic=app.state.traffic)
    return app


async def _get_openapi_document(request: Request) -> Response:
    return json_io.build_response(request.app.openapi())


async def _check_query_parameters(request: Request) -> None:
    """FastAPI ignores unknown and repeated parameters, so a mistyped filter would select everything."""
    if not request.scope["query_string"]:
        return
    declared = {field.alias for field in get_flat_params(request.scope["route"].dependant)}
    accepted = sorted(declared - request.path_params.keys())
    for name in request.query_params:
        if name not in accepted:
            raise GatelineError(
                f"unknown query parameter {name[:40]!a}; this route accepts {', '.join(accepted) or 'none'}"
            )
        if len(request.query_params.getlist(name)) > 1:
            raise GatelineError(f"query parameter {name!a} is given more than once")


async def _handle_error(request: Request, error: Exception) -> Response:
    status = next(
        status for error_type, (status, _) in _STATUS_BY_ERROR_TYPE.items() if isinstance(error, error_type)
    )
    text = (
        json_io.format_validation_errors(error.errors())
        if isinstance(error, RequestValidationError)
        else str(error)
    )
    headers: Mapping[str, str] | None = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    if build_challenge_headers := request.scope.get("build_challenge_headers"):
        headers = build_challenge_headers(error)
    if isinstance(error, HTTPException):
        status, text, headers = error.status_code, error.detail, error.headers
    return json_io.build_response({"error": text, "kind": type(error).__name__}, status, headers)


class _ResponseMiddleware:
    """Adds the security headers to each response, and records its duration in the tenant's metrics."""

    def __init__(self, app: ASGIApp, traffic: Mapping[str, monitoring.RequestMetrics]) -> None:
        self._app, self._traffic = app, traffic

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.perf_counter()

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_SECURITY_HEADERS]
                if "tenant" in scope:
                    histogram = self._traffic[scope["tenant"]].duration_histogram
                    histogram.labels(scope["route"].name, message["status"]).observe(
                        time.perf_counter() - start_time
                    )
            await send(message)

        await self._app(scope, receive, send_with_headers)
