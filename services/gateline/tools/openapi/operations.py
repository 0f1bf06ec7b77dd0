"""Converts each operation of a description to a tool's definition."""

import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote

from openapi_pydantic import Operation, SecurityScheme

from gateline.core.errors import ConfigError
from gateline.core.validation import SchemaError, Validator
from gateline.tools.openapi.bodies import convert_body
from gateline.tools.openapi.document import OpenApiDocument, UnsupportedOperationError, parse_object
from gateline.tools.openapi.parameters import HTTP_TOKEN, ParameterArgument, convert_parameters
from gateline.tools.openapi.routes import Route, list_routes
from gateline.tools.openapi.schemas import Schema, SchemaConverter
from gateline.tools.openapi.template import (
    PATH_VARIABLE,
    RequestTemplate,
    TokenBinding,
    get_essence,
    is_json_media_type,
)


class ConvertedOperation(NamedTuple):
    description: str
    input_schema: Schema
    request: RequestTemplate


def convert_operations(
    document: OpenApiDocument, base_url: str, supplied_headers: Collection[str] = ()
) -> tuple[dict[str, ConvertedOperation], dict[str, str]]:
    """Returns the operations that can be served, and the reason for each of the others, by tool name."""
    try:
        routes = list_routes(document)
    except UnsupportedOperationError as error:
        raise ConfigError(f"the OpenAPI description is not usable: {error}") from None
    converter, operations, reasons = _OperationConverter(document, base_url, supplied_headers), {}, {}
    for name, route in routes.items():
        try:
            operations[name] = converter.convert_operation(route)
        except (UnsupportedOperationError, SchemaError) as error:
            reasons[name] = str(error)
        except RecursionError:
            reasons[name] = "its schemas are nested too deep"
        except TypeError as error:  # From orjson, for an integer over 64 bits or a YAML value with a tag.
            reasons[name] = f"its schemas are not JSON: {error}"
    return operations, reasons


class _OperationConverter:
    def __init__(self, document: OpenApiDocument, base_url: str, supplied_headers: Collection[str]) -> None:
        self._document, self._base_url = document, base_url.rstrip("/")
        self._supplied = {("header", name.lower()) for name in supplied_headers}
        self._schemas = SchemaConverter(document, keeps_defaults=True)
        # A default is sent if its argument is absent. In a PATCH, that would overwrite the stored value.
        self._patch_schemas = SchemaConverter(document, keeps_defaults=False)

    def convert_operation(self, route: Route) -> ConvertedOperation:
        if route.problem:
            raise UnsupportedOperationError(route.problem)
        if route.method == "TRACE":
            raise UnsupportedOperationError("TRACE returns the request, with its credentials")
        fields, path = route.operation, _check_path(route.path)
        self._check_servers(route)
        operation = parse_object(
            Operation, {name: fields.get(name) for name in ("deprecated", "security")}, "the operation"
        )
        token = self._select_token_binding(operation)
        converter = self._patch_schemas if route.method == "PATCH" else self._schemas
        token_name = token.get("name", "")
        token_key = token["scheme"], token_name.lower() if token["scheme"] == "header" else token_name
        sources = [*_get_list(route.path_item, "parameters"), *_get_list(fields, "parameters")]
        parameters = convert_parameters(
            self._document, converter, path, sources, self._supplied | {token_key}
        )
        request = RequestTemplate(method=route.method, path=path, parameters={}, token=token)
        schema: Schema = {"type": "object", "properties": {}, "required": []}
        if fields.get("requestBody") and (
            body := convert_body(self._document, converter, fields["requestBody"])
        ):
            request["body"] = body.binding
            schema |= body.schema
        _add_parameters(request, schema, parameters)
        if route.excluded_paths:
            request["excluded_paths"] = route.excluded_paths
        self._describe_responses(request, fields)
        schema.setdefault("additionalProperties", False)
        schema = {keyword: value for keyword, value in schema.items() if value != []}
        description = _build_description(route, is_deprecated=operation.deprecated)
        schema = converter.bundle_schema(schema)
        Validator(schema)  # So that the import reports a schema that the gate could not compile.
        return ConvertedOperation(description, schema, request)

    def _check_servers(self, route: Route) -> None:
        urls = _list_server_urls(route.operation) or _list_server_urls(route.path_item)
        default_urls = _list_server_urls(self._document.root)
        addresses = {url.rpartition("//")[2] for url in (self._base_url, *default_urls)}
        if urls and default_urls and addresses.isdisjoint(url.rpartition("//")[2] for url in urls):
            raise UnsupportedOperationError(
                f"it has a server of its own: add a toolset whose base_url is {urls[0]!r}"
            )

    def _select_token_binding(self, operation: Operation) -> TokenBinding:
        """Prefers a bearer token to an API key, and that to Basic authentication."""
        root, bindings = self._document.root, []
        requirements = operation.security or _get_list(root, "security")
        components = self._document.resolve_object(root.get("components") or {}, "`components`")
        schemes = self._document.resolve_object(components.get("securitySchemes") or {}, "`securitySchemes`")
        names = [name for requirement in requirements if type(requirement) is dict for name in requirement]
        for name in [name for name in names if name in schemes] or schemes:
            label = f"the security scheme {name!r}"
            scheme = parse_object(SecurityScheme, self._document.resolve_object(schemes[name], label), label)
            match scheme.type, scheme.security_scheme_in, (scheme.scheme or "").lower():
                case ("oauth2" | "openIdConnect", _, _) | ("http", _, "bearer"):
                    return TokenBinding(scheme="bearer")
                case "apiKey", ("header" | "query" | "cookie") as location, _:
                    is_valid = scheme.name and (location == "query" or HTTP_TOKEN.fullmatch(scheme.name))
                    # A key that `headers` sets is a second credential, such as an application's id.
                    if is_valid and (location, str(scheme.name).lower()) not in self._supplied:
                        bindings.append(TokenBinding(scheme=location, name=str(scheme.name)))
                case "http", _, "basic":
                    bindings.append(TokenBinding(scheme="basic"))
        default = TokenBinding(scheme="bearer")
        return min(bindings, key=lambda binding: binding["scheme"] == "basic", default=default)

    def _describe_responses(self, request: RequestTemplate, operation: dict[str, Any]) -> None:
        """A defect in a response's description does not keep the request from being sent."""
        media_types, header_names = set[str](), set[str]()
        responses = operation.get("responses")
        for status, source in responses.items() if isinstance(responses, dict) else ():
            with suppress(UnsupportedOperationError):
                if status.startswith("2"):
                    response = self._document.resolve_object(source, "")
                    media_types.update(self._document.resolve_object(response.get("content") or {}, ""))
                    header_names.update(self._document.resolve_object(response.get("headers") or {}, ""))
        json_types = {get_essence(name) for name in media_types if is_json_media_type(name)}
        if json_types:
            request["accept"] = "application/json" if "application/json" in json_types else min(json_types)
        if names := {name.lower() for name in header_names} - {"set-cookie", "authorization"}:
            request["response_headers"] = sorted(names)


def _add_parameters(request: RequestTemplate, schema: Schema, parameters: list[ParameterArgument]) -> None:
    """A parameter whose name is taken gets its location as a prefix, as in `path_id`."""
    body_properties, body_required = schema["properties"], schema["required"]
    name_counts = Counter([*body_properties, *(parameter.binding["name"] for parameter in parameters)])
    properties, required = {}, []
    for binding, parameter_schema, is_required in parameters:
        name = binding["name"]
        while name_counts[name] > (name == binding["name"]):
            name = f"{binding['location']}_{name}"
        name_counts[name] = 1
        request["parameters"][name], properties[name] = binding, parameter_schema
        if is_required:
            required.append(name)
    schema["properties"], schema["required"] = properties | body_properties, required + body_required


def _check_path(declared_path: str) -> str:
    path = declared_path.partition("#")[0]
    literal_path, _, query = PATH_VARIABLE.sub("_", path).partition("?")
    if (
        not path.startswith("/")
        or re.search(r"[{}\\\x00-\x1f]", literal_path + query)
        or {".", ".."} & {*unquote(literal_path).split("/")}
        or "{" in path.partition("?")[2]
    ):
        raise UnsupportedOperationError(f"{declared_path!r} is not a valid path template")
    return path


def _get_list(fields: dict[str, Any], name: str) -> list[Any]:
    if not isinstance(value := fields.get(name) or [], list):
        raise UnsupportedOperationError(f"`{name}` is not a list")
    return value


def _list_server_urls(fields: dict[str, Any]) -> list[str]:
    """With each variable at its default."""
    urls = []
    for server in _get_list(fields, "servers"):
        if isinstance(server, dict) and isinstance(url := server.get("url"), str):
            variables = server.get("variables")
            for name, variable in variables.items() if isinstance(variables, dict) else ():
                if isinstance(variable, dict):
                    url = url.replace(f"{{{name}}}", str(variable.get("default")))
            urls.append(url.rstrip("/"))
    return urls


def _build_description(route: Route, *, is_deprecated: bool) -> str:
    texts = [route.operation.get(name) or route.path_item.get(name) for name in ("summary", "description")]
    paragraphs = [text.strip() for text in texts if isinstance(text, str) and text.strip()]
    paragraphs = paragraphs or [f"{route.method} {route.path}"]
    return "\n\n".join(dict.fromkeys(["Deprecated."] * is_deprecated + paragraphs))
