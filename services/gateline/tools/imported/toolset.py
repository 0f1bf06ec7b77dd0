"""The `Toolset` for any `Upstream`."""

import asyncio
import importlib
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from gateline.config.object_loader import load_object
from gateline.core.catalog import Catalog, ToolSpec
from gateline.core.errors import ConfigError, GatelineError, UnavailableError
from gateline.core.settings import ToolsetSettings
from gateline.telemetry.spans import format_traceparent
from gateline.tools.auxiliary import AuxiliaryFunction, build_auxiliary_functions
from gateline.tools.call import Call
from gateline.tools.errors import ToolChanged, ToolRefusal, convert_refusals, replace_error_text
from gateline.tools.imported.catalog import build_catalog
from gateline.tools.imported.credentials import Credentials
from gateline.tools.imported.lock_file import LockedToolset, read_lock
from gateline.tools.imported.monitor import UpstreamMonitor
from gateline.tools.imported.person_calls import PersonCaller
from gateline.tools.imported.person_sessions import PersonSessionPool
from gateline.tools.imported.upstream import CHANGED_DETAIL, Listing, ToolRequest, Upstream
from gateline.tools.read_access import allow_reads
from gateline.tools.spec import get_argument_names
from gateline.tools.thread_pool import DaemonThreadPool

_UPSTREAM_CLASSES = {
    "mcp": "gateline.tools.mcp:McpUpstream",
    "openapi": "gateline.tools.openapi:OpenApiUpstream",
}
"""By protocol. Each is imported on first use, since it needs an extra and is slow to import."""


class ImportedToolset:
    """Runs each call by the `ToolSpec` that `apply` published, so an executor needs no files or restart.

    A live upstream's definitions are fetched again before every call, since it need not announce a change
    and can restart undetected. This also detects a dead upstream before the call has been sent.
    """

    def __init__(self, settings: ToolsetSettings, root: Path, upstream: Upstream | None = None) -> None:
        self._settings, self._root = settings, root
        self._upstream = upstream or _create_upstream(settings, root)
        self._credentials = Credentials(settings.upstream, root)
        self._person_caller = None
        if "oauth" in settings.upstream:
            sessions = PersonSessionPool(self._upstream, partial(_create_upstream, settings, root))
            self._person_caller = PersonCaller(settings.upstream_url or "", sessions, self._credentials)
        self.monitor = UpstreamMonitor(settings.name, self._check_upstream)
        self.published_tools: Mapping[str, ToolSpec] | None = None
        """This toolset's current catalog, once an executor serves it."""
        self._raw_listing: Listing | None = None
        self._listing = Listing([])
        self._thread_pool = DaemonThreadPool()
        self._functions: dict[tuple[str, str, str], AuxiliaryFunction] = {}
        """By option, reference and tool digest."""
        self._local_specs: dict[str, ToolSpec] | None = None

    async def fetch_listing(self) -> Listing:
        """Return what the upstream lists now, whether or not it is pinned. Not for use while serving."""
        try:
            return await self._fetch_redacted_listing()
        finally:
            await self._upstream.close()

    async def load_catalog(self) -> Catalog:
        lock = self._read_lock()
        catalog = self._build_catalog(lock, await self.fetch_listing())
        for spec in list(catalog.tools):
            try:
                for option in spec.functions:
                    self._load_function(spec, option)
            except ConfigError as error:
                catalog.tools.remove(spec)
                catalog.withheld[spec.name] = str(error)
        return catalog

    @asynccontextmanager
    async def serve_tools(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._upstream.close)
            stack.callback(self._thread_pool.close)
            if self._person_caller:
                await stack.enter_async_context(self._person_caller.sessions.run_in_background())
            await stack.enter_async_context(self.monitor.run_in_background())
            yield

    def get_digest(self, name: str) -> str | None:
        spec = (self._local_specs or {}).get(name)
        return spec.digest if spec and not self.has_changed(spec) else None

    def has_changed(self, spec: ToolSpec) -> bool:
        """Whether the latest listing of a live upstream lacks the definition that `spec` pins."""
        if spec.imported is None or self.monitor.listing is None:
            return False
        return self.monitor.digests.get(spec.imported["name"]) != spec.imported["digest"]

    async def run(self, name: str, arguments: dict[str, Any], call: Call) -> Any:
        if self._person_caller or call.token_source:
            person_caller, spec = self._get_person_caller(call), self._check_spec(call.spec)
            return await person_caller.call_tool(_build_request(spec, arguments, {}, call), spec)
        try:
            request = await self._prepare_request(name, arguments, call)
        except ToolRefusal:
            raise
        except GatelineError as error:
            raise ToolRefusal(f"the call was not sent: {error}") from None
        try:
            output = await self._upstream.call_tool(request)
        except Exception as error:
            if (text := self._credentials.redact_secrets(str(error))) == str(error):
                raise
            redacted_error = replace_error_text(error, text)
        else:
            return self._credentials.redact_secrets(output)
        raise redacted_error  # Outside `except`, so that the original error is not chained to it.

    async def run_function(self, name: str, function: str, arguments: dict[str, Any], call: Call) -> Any:
        spec = call.spec if call.spec and call.spec.imported else await self._find_local_spec(name, call.spec)
        if function not in spec.functions:
            raise ToolRefusal(f"the tool declares no {function} here")
        with convert_refusals():
            arguments = spec.resolver.fill_defaults(arguments)
        if self._person_caller or call.token_source:
            # Before the function, which might otherwise catch the refusal for missing consent.
            await self._get_person_caller(call).prefetch_token(call, spec)
        allow_reads(call, self._find_read_spec, self.run)
        return await self._load_function(spec, function).run(arguments, call, self._thread_pool)

    def _load_function(self, spec: ToolSpec, option: str) -> AuxiliaryFunction:
        reference = spec.imported["table"][option] if spec.imported else ""
        if (key := (option, reference, spec.digest)) not in self._functions:
            self._functions[key] = build_auxiliary_functions(
                {option: reference},
                get_argument_names(spec.input_schema),
                partial(load_object, root=self._root),
            )[option]
        return self._functions[key]

    async def _find_read_spec(self, name: str) -> ToolSpec | None:
        """`name` may lack the toolset's prefix."""
        names = self._settings.upstream.get("prefix", "") + name, name
        if self.published_tools is not None:
            return next(filter(None, map(self.published_tools.get, names)), None)
        spec = next(filter(None, map((self._local_specs or {}).get, names)), None)
        if spec is None or self.has_changed(spec):
            self._build_catalog(
                self._read_lock(), self.monitor.listing or await self._fetch_redacted_listing()
            )
            spec = next(filter(None, map((self._local_specs or {}).get, names)), None)
        return spec

    async def _prepare_request(self, name: str, arguments: dict[str, Any], call: Call) -> ToolRequest:
        spec = call.spec if call.spec and call.spec.name == name else None
        if self._upstream.is_live:
            await self._check_availability(spec.timeout if spec else ToolSpec.timeout)
        if not (spec and spec.imported):
            spec = await self._find_local_spec(name, spec)
        return _build_request(
            self._check_spec(spec), arguments, await self._credentials.resolve_headers(), call
        )

    def _check_spec(self, spec: ToolSpec | None) -> ToolSpec:
        if (
            not (spec and spec.imported)
            or spec.imported["protocol"] != self._settings.protocol
            or self.has_changed(spec)
        ):
            raise ToolChanged(CHANGED_DETAIL)
        return spec

    def _get_person_caller(self, call: Call) -> PersonCaller:
        """A stale executor must send neither the shared token nor a person's token for another upstream."""
        if (
            self._person_caller
            and call.token_source
            and call.token_source.resource == self._person_caller.resource
        ):
            return self._person_caller
        raise ToolRefusal(
            "the call was not sent: the executor's `oauth` table or URL differs from the applied one;"
            " run `gateline apply`, and restart the executor"
        )

    async def _check_upstream(self) -> Listing | None:
        """Raises `UnavailableError` if a secret cannot be read, so that `gateline status` reports it."""
        if self._person_caller:
            return None  # Only a person's call has a token.
        if self._upstream.is_live:
            return await self._fetch_redacted_listing()
        await self._credentials.resolve_headers()
        return None

    async def _check_availability(self, call_timeout: float) -> None:
        try:
            # Half of the call's timeout, because after the full timeout a WRITE's outcome would be unknown.
            await asyncio.wait_for(self.monitor.refresh_listing(), call_timeout / 2)
        except TimeoutError:
            raise UnavailableError("the upstream is not answering") from None
        if cause := self.monitor.unavailable_cause:
            raise UnavailableError(cause)

    async def _find_local_spec(self, name: str, published: ToolSpec | None) -> ToolSpec:
        """Use the project's files, for a tool that version 0.1.0 published or a call with no executor."""
        if self._local_specs is None or name not in self._local_specs:
            self._build_catalog(
                self._read_lock(), self.monitor.listing or await self._fetch_redacted_listing()
            )
        spec = (self._local_specs or {}).get(name)
        if spec is None or (published and published.digest != spec.digest):
            raise ToolChanged(CHANGED_DETAIL)
        return spec

    def _read_lock(self) -> LockedToolset:
        return read_lock(self._root).get(self._settings.name, LockedToolset())

    def _build_catalog(self, lock: LockedToolset, listing: Listing) -> Catalog:
        catalog = build_catalog(self._settings, lock, listing)
        self._local_specs = {spec.name: spec for spec in catalog.tools}
        return catalog

    async def _fetch_redacted_listing(self) -> Listing:
        """Returns the same object for as long as the upstream does."""
        try:
            # Only the executor needs the secrets of an upstream whose definitions are in a file.
            headers = await self._credentials.resolve_headers() if self._upstream.is_live else {}
            listing = await self._upstream.list_definitions(headers)
        except GatelineError as error:
            error.args = tuple(self._credentials.redact_secrets(list(error.args)))
            raise
        if listing is not self._raw_listing:
            redacted = self._credentials.redact_definitions(msgspec.to_builtins(listing))
            self._raw_listing, self._listing = listing, msgspec.convert(redacted, Listing)
        return self._listing


def _build_request(
    spec: ToolSpec, arguments: dict[str, Any], headers: Mapping[str, str], call: Call
) -> ToolRequest:
    assert spec.imported is not None, "`_check_spec` comes first"
    with convert_refusals():
        arguments = spec.resolver.fill_defaults(arguments)
    traceparent = format_traceparent() or call.traceparent
    return ToolRequest(
        name=spec.imported["name"],
        binding=spec.imported["binding"],
        arguments=arguments,
        table=spec.imported["table"],
        headers=headers,
        trace_context={"traceparent": traceparent} if traceparent else {},
        call=call,
    )


def _create_upstream(settings: ToolsetSettings, root: Path) -> Upstream:
    module_name, _, class_name = _UPSTREAM_CLASSES[settings.protocol or ""].partition(":")
    upstream: Upstream = getattr(importlib.import_module(module_name), class_name)(settings.upstream, root)
    return upstream
