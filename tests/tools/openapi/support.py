"""An HTTP server that records its requests, and builders of small OpenAPI descriptions."""

import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

from aiohttp import web

from gateline.core.arguments import ArgumentResolver
from gateline.core.codes import Refusal
from gateline.tools import Call
from gateline.tools.imported.upstream import ToolRequest
from gateline.tools.openapi import OpenApiUpstream

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


@asynccontextmanager
async def run_server(ssl_context=None):
    """Responds with `await server.respond(request)`, which a test may replace."""

    async def respond(request):
        return web.json_response({"ok": True})

    async def handle_request(request):
        server.requests.append(
            SimpleNamespace(
                method=request.method,
                target=request.raw_path,
                headers=request.headers,
                body=await request.read(),
            )
        )
        return await server.respond(request)

    server = SimpleNamespace(requests=[], respond=respond)
    runner = web.ServerRunner(web.Server(handle_request, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=ssl_context).start()
    server.url = f"{'https' if ssl_context else 'http'}://127.0.0.1:{runner.addresses[0][1]}"
    try:
        yield server
    finally:
        await runner.cleanup()


def build_description(paths, *, version="3.0.3", schemas=None, **fields):
    components = {"schemas": schemas or {}} | fields.pop("components", {})
    info = {"title": "Shop", "version": "1"}
    return {"openapi": version, "info": info, "paths": paths, "components": components, **fields}


def build_operation(*parameters, name="call", body=None, media_type="application/json", **fields):
    operation = {"operationId": name, "parameters": list(parameters), **fields}
    if body is not None:
        operation["requestBody"] = {"required": True, "content": {media_type: {"schema": body}}}
    return operation


def build_parameter(name, location, schema=STRING, **fields):
    return {"name": name, "in": location, "schema": schema, **fields}


def build_object(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def build_reference(name):
    return {"$ref": f"#/components/schemas/{name}"}


class Service:
    """Lists and calls the operations of one description, as a toolset does."""

    def __init__(self, directory, description, base_url="http://127.0.0.1", **settings):
        if description is not None:
            (directory / "shop.json").write_text(json.dumps(description))
        self.upstream = OpenApiUpstream({"spec": "shop.json", "base_url": base_url} | settings, directory)

    async def load_definitions(self):
        listing = await self.upstream.list_definitions({})
        self.definitions = {definition.name: definition for definition in listing.definitions}
        self.withheld = listing.withheld
        return self

    def accepts_arguments(self, arguments, name="call"):
        """Whether the schema gate would pass `arguments`."""
        resolver = ArgumentResolver(self.definitions[name].input_schema)
        try:
            return not resolver.validator.find_problem(arguments) and bool(
                resolver.resolve_arguments(arguments)
            )
        except Refusal:
            return False

    async def call(self, arguments, name="call", *, headers=None, call=None, **table):
        assert self.accepts_arguments(arguments, name)
        definition = self.definitions[name]
        request = ToolRequest(
            name=name,
            binding=json.loads(json.dumps(definition.binding)),
            arguments=ArgumentResolver(definition.input_schema).fill_defaults(arguments),
            table={"side_effect": definition.side_effect} | table,
            headers=headers or {},
            trace_context={},
            call=call or Call("acme", "bot"),
        )
        return await self.upstream.call_tool(request)
