"""What a real server receives for a call's arguments."""

import base64
import json
from email import message_from_bytes
from urllib.parse import parse_qsl, unquote

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from gateline.tools import Call, ToolRefusal
from gateline.tools.imported.credentials import Credentials
from gateline.tools.openapi.request import build_request
from tests.tools.openapi.support import INTEGER, STRING, build_object, build_operation, build_parameter

ARRAY, OBJECT = ["a", "b c"], {"r": 1, "g": True}
FORM = "application/x-www-form-urlencoded"


def build_paths(location, **fields):
    path = "/items/{v}/tags" if location == "path" else "/items"
    return {path: {"get": build_operation(build_parameter("v", location, {}, **fields))}}


@pytest.mark.parametrize(
    ("location", "style", "explode", "value", "expected"),
    [
        ("path", None, None, "a b?#é%", "/items/a%20b%3F%23%C3%A9%25/tags"),
        ("path", None, None, 5.0, "/items/5/tags"),
        ("path", "simple", False, ARRAY, "/items/a,b%20c/tags"),
        ("path", "simple", False, OBJECT, "/items/r,1,g,true/tags"),
        ("path", "simple", True, OBJECT, "/items/r=1,g=true/tags"),
        ("path", "label", False, ARRAY, "/items/.a,b%20c/tags"),
        ("path", "label", True, OBJECT, "/items/.r=1.g=true/tags"),
        ("path", "matrix", False, ARRAY, "/items/;v=a,b%20c/tags"),
        ("path", "matrix", True, ARRAY, "/items/;v=a;v=b%20c/tags"),
        ("query", None, None, "a&admin=1#+", "/items?v=a%26admin%3D1%23%2B"),
        ("query", None, None, 1e-7, "/items?v=0.0000001"),
        ("query", None, None, None, "/items"),
        ("query", None, None, ARRAY, "/items?v=a&v=b%20c"),
        ("query", None, None, OBJECT, "/items?r=1&g=true"),
        ("query", "form", False, OBJECT, "/items?v=r,1,g,true"),
        ("query", "spaceDelimited", False, [1, 2], "/items?v=1%202"),
        ("query", "pipeDelimited", False, [1, 2], "/items?v=1%7C2"),
        ("query", "deepObject", True, {"a": [{"b": 1}]}, "/items?v%5Ba%5D%5B0%5D%5Bb%5D=1"),
    ],
)
async def test_a_parameter_is_sent_in_its_style(
    load_service, server, location, style, explode, value, expected
):
    service = await load_service(build_paths(location, style=style, explode=explode))
    await service.call({"v": value})
    assert server.requests[0].target == expected


async def test_header_cookie_and_json_parameters_are_sent(load_service, server):
    operation = build_operation(
        build_parameter("X-Tags", "header", {"type": "array"}),
        build_parameter("theme", "cookie"),
        {"name": "filter", "in": "query", "content": {"application/json": {"schema": {"type": "object"}}}},
    )
    settings = {"base_url": f"{server.url}/v1/"}
    service = await load_service({"/items?fixed=1#variant": {"get": operation}}, settings=settings)
    await service.call({"X-Tags": ARRAY, "theme": "a; admin=1", "filter": {"a": 1}})
    [request] = server.requests
    assert request.target == "/v1/items?fixed=1&filter=%7B%22a%22%3A1%7D"
    assert (request.headers["X-Tags"], request.headers["Cookie"]) == ("a,b c", "theme=a%3B%20admin%3D1")


@pytest.mark.parametrize(
    ("location", "fields", "values"),
    [
        ("path", {}, ["", " ", ".", "..", "%2e", "%2E%2e", "%252e", "..;x", "/", "a/b", "a%2Fb", "a\\b"]),
        ("path", {}, ["//other.invalid", "a\0", "a\n", None, [], ["a,b"], [".."]]),
        ("path", {"style": "label"}, ["", "."]),
        ("query", {"explode": False}, [["a,b"]]),
        ("query", {"style": "pipeDelimited"}, [["a|b"]]),
        ("query", {"style": "deepObject"}, [{"a][b": 1}]),
        ("query", {}, [{"limit": 1000}, {"limit[]": 1000}, {"_method": "DELETE"}]),
        ("header", {}, ["a\r\nHost: other.invalid", "a\0", " a", "Zürich", ["a,b"]]),
    ],
)
async def test_a_value_that_would_not_stay_data_is_refused_unsent(
    load_service, server, location, fields, values
):
    paths = build_paths(location, **fields)
    next(iter(paths.values()))["get"]["parameters"].append(build_parameter("limit", "query", INTEGER))
    service = await load_service(paths)
    for value in values:
        with pytest.raises(ToolRefusal):
            await service.call({"v": value})
    assert server.requests == []


@given(st.lists(st.text("./\\%25eEfF;?#@: a"), min_size=2, max_size=2))
def test_any_path_arguments_are_refused_or_stay_in_their_segment(values):
    bindings = {
        name: {"name": name, "location": "path", "style": "simple", "explode": False} for name in "ab"
    }
    template = {"method": "GET", "path": "/x/{a}{b}/y", "parameters": bindings, "token": {"scheme": "bearer"}}
    try:
        path = build_request(template, dict(zip("ab", values, strict=True))).path
    except ToolRefusal:
        return
    assert unquote(path).split("/") == ["", "x", "".join(values), "y"]
    assert not {"?", "#"} & set(path) and unquote(unquote(path)).split("/")[2] not in ("", ".", "..")


async def test_allow_slashes_sends_them_encoded_and_still_refuses_dot_segments(load_service, server):
    service = await load_service(build_paths("path"))
    await service.call({"v": "docs/a.md"}, allow_slashes=True)
    for value in ("docs/../a", "/a", "a//b", "a\\..\\b"):
        with pytest.raises(ToolRefusal):
            await service.call({"v": value}, allow_slashes=True)
    assert [request.target for request in server.requests] == ["/items/docs%2Fa.md/tags"]


async def test_a_path_argument_cannot_select_another_operation(load_service, server):
    names = {"/orders/{id}": "call", "/orders/all": "clear", "/orders/{id}:purge": "purge"}
    service = await load_service(
        {path: {"delete": build_operation(name=name)} for path, name in names.items()}
    )
    for value in ("all", "ALL", "1:purge"):
        with pytest.raises(ToolRefusal, match="another operation"):
            await service.call({"id": value})
    await service.call({"id": "allen"})
    await service.call({"id": "all"}, "purge")
    assert [request.target for request in server.requests] == ["/orders/allen", "/orders/all:purge"]


@pytest.mark.parametrize(
    ("media_type", "schema", "arguments", "expected"),
    [
        ("application/json", build_object(a=STRING), {}, b"{}"),
        ("application/merge-patch+json", build_object(a={}), {"a": None}, b'{"a":null}'),
        ("application/json", {"type": "array"}, {"body": [1]}, b"[1]"),
        ("application/json", {"type": "object"}, {"body": {"any": 1}}, b'{"any":1}'),
        ("application/json", build_object(a={}) | {"additionalProperties": INTEGER}, {"b": 1}, b'{"b":1}'),
        ("text/plain", STRING, {"body": "é"}, "é".encode()),
        ("image/png", STRING | {"format": "binary"}, {"body": "AP8="}, b"\x00\xff"),
    ],
)
async def test_a_body_is_sent_in_its_media_type(
    load_service, server, media_type, schema, arguments, expected
):
    service = await load_service({"/a": {"post": build_operation(body=schema, media_type=media_type)}})
    await service.call(arguments)
    assert (server.requests[0].headers["Content-Type"], server.requests[0].body) == (media_type, expected)


async def test_a_form_follows_its_encodings(load_service, server):
    schema = build_object(note=STRING, tags={}, card={}, extra={}) | {"additionalProperties": True}
    operation = build_operation(body=schema, media_type=FORM)
    operation["requestBody"]["content"][FORM]["encoding"] = {"card": {"style": "deepObject", "explode": True}}
    service = await load_service({"/a": {"post": operation}})
    await service.call({"note": "a&b=c", "tags": [1, 2], "card": {"expiry": {"year": 30}}, "extra": {"a": 1}})
    assert parse_qsl(server.requests[0].body.decode()) == [
        ("note", "a&b=c"),
        ("tags", "1"),
        ("tags", "2"),
        ("card[expiry][year]", "30"),
        ("extra", '{"a":1}'),
    ]
    with pytest.raises(ToolRefusal, match="another parameter"):
        await service.call({"card[expiry]": 1})


async def test_a_multipart_form_sends_base64_arguments_as_files(load_service, server):
    schema = build_object(title=STRING, scan=STRING | {"format": "binary"})
    service = await load_service(
        {"/a": {"post": build_operation(body=schema, media_type="multipart/form-data")}}
    )
    await service.call({"title": "é", "scan": "AP8="})
    [request] = server.requests
    message = message_from_bytes(
        f"Content-Type: {request.headers['Content-Type']}\r\n\r\n".encode() + request.body
    )
    parts = [(part.get_filename(), part.get_payload(decode=True)) for part in message.get_payload()]
    assert parts == [(None, "é".encode()), ("scan", b"\x00\xff")]
    with pytest.raises(ToolRefusal, match="'scan' must be base64"):
        await service.call({"scan": "?"})


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        ({"type": "http", "scheme": "bearer"}, "Authorization: Bearer ann:s+cret"),
        (
            {"type": "http", "scheme": "basic"},
            f"Authorization: Basic {base64.b64encode(b'ann:s+cret').decode()}",
        ),
        ({"type": "apiKey", "in": "header", "name": "X-Key"}, "X-Key: ann:s+cret"),
        ({"type": "apiKey", "in": "cookie", "name": "key"}, "Cookie: key=ann:s+cret"),
        ({"type": "apiKey", "in": "query", "name": "key"}, "/a?key=ann%3As%2Bcret"),
    ],
)
async def test_the_token_goes_where_the_security_scheme_says_and_no_echo_returns_it(
    load_service, server, scheme, expected, tmp_path, monkeypatch
):
    async def echo_credentials(request):
        names = [name for name in ("Authorization", "X-Key", "Cookie") if name in request.headers]
        server.received = " ".join(f"{name}: {request.headers[name]}" for name in names) or request.raw_path
        return web.Response(text=server.received, headers={"Link": server.received})

    server.respond = echo_credentials
    service = await load_service(
        {"/a": {"get": build_operation()}},
        components={"securitySchemes": {"main": scheme}},
        settings={"token_env": "SHOP_TOKEN"},
    )
    monkeypatch.setenv("SHOP_TOKEN", "ann:s+cret")
    credentials = Credentials({"token_env": "SHOP_TOKEN"}, tmp_path)
    output = credentials.redact_secrets(
        await service.call({}, headers=await credentials.resolve_headers(None))
    )
    assert server.received == expected
    assert expected[-6:] not in json.dumps(output)


async def test_the_idempotency_header_identifies_one_action_of_one_tenant(load_service, server):
    paths = {"/a": {"post": build_operation(body=build_object(amount=INTEGER))}}
    service = await load_service(paths, settings={"idempotency_header": "Idempotency-Key"})
    for tenant, key, amount in [("a", "k", 1), ("a", "k", 1), ("b", "k", 1), ("a", "l", 1), ("a", "k", 2)]:
        await service.call({"amount": amount}, call=Call(tenant, "bot", idempotency_key=key))
    first, retry, *others = (request.headers["Idempotency-Key"] for request in server.requests)
    assert first == retry and len({first, *others}) == 4


@pytest.mark.parametrize("key", [" AMOUNT", " amount", "Max.Fee", "_METHOD"])
@pytest.mark.parametrize("location", ["query", "form"])
async def test_a_key_that_a_server_may_read_as_a_declared_name_is_refused(
    load_service, server, key, location
):
    if location == "query":
        parameters = [build_parameter(name, "query") for name in ("amount", "max_fee")]
        operation = build_operation(*parameters, build_parameter("filter", "query", {"type": "object"}))
        arguments = {"amount": "5", "filter": {key: "5000"}}
    else:
        body = build_object(amount={}, max_fee={}) | {"additionalProperties": True}
        operation = build_operation(body=body, media_type="application/x-www-form-urlencoded")
        arguments = {"amount": "5", key: "5000"}
    with pytest.raises(ToolRefusal, match="another parameter"):
        await (await load_service({"/a": {"post": operation}})).call(arguments)
    assert server.requests == []


async def test_a_json_key_that_differs_from_a_declared_one_only_in_case_is_refused(load_service, server):
    body = build_object(amount=INTEGER) | {"additionalProperties": True}
    service = await load_service({"/a": {"post": build_operation(body=body)}})
    assert not service.accepts_arguments({"amount": 5, "Amount": 5000}, "call")
    await service.call({"amount": 5, "note[0]": "a"})
    assert len(server.requests) == 1
