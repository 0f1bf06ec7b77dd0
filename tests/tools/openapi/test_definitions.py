"""How a description's operations become tools."""

import json

import pytest

from gateline.core.errors import ConfigError
from tests.tools.openapi.support import (
    INTEGER,
    STRING,
    Service,
    build_description,
    build_object,
    build_operation,
    build_parameter,
    build_reference,
)


def build_post(body, **fields):
    return {"/orders": {"post": build_operation(body=body, **fields)}}


async def test_path_query_header_and_body_form_one_argument_object(load_service):
    operation = build_operation(
        build_parameter("notify", "query", {"type": "boolean"}, description="Send an email."),
        build_parameter("X-Reason", "header", required=True),
        body=build_object("amount", amount=INTEGER),
        summary="Refund an order",
        description="It cannot be undone.",
    )
    path_item = {"parameters": [build_parameter("id", "path")], "post": operation}
    definition = (await load_service({"/orders/{id}/refunds": path_item})).definitions["call"]
    assert definition.description == "Refund an order\n\nIt cannot be undone."
    assert definition.input_schema == {
        "type": "object",
        "properties": {
            "id": STRING,
            "notify": {"type": "boolean", "description": "Send an email."},
            "X-Reason": STRING,
            "amount": INTEGER,
        },
        "required": ["id", "X-Reason", "amount"],
        "additionalProperties": False,
    }
    assert (definition.binding["method"], definition.binding["path"]) == ("POST", "/orders/{id}/refunds")
    assert definition.binding["parameters"]["notify"]["location"] == "query"


async def test_only_get_and_head_are_reads(load_service):
    methods = ["get", "head", "post", "put", "patch", "delete", "options"]
    service = await load_service({"/a": {method: build_operation(name=method) for method in methods}})
    assert [name for name in methods if service.definitions[name].side_effect == "READ"] == ["get", "head"]


async def test_missing_and_colliding_operation_ids_get_names_that_ignore_order(load_service):
    paths = {
        "/orders/{id}": {"get": {}, "delete": {"operationId": "remove"}},
        "/users/{id}": {"delete": {"operationId": "remove"}, "get": {"operationId": "Get a user"}},
        "/a-b": {"get": {}},
        "/a_b": {"get": {}},
        "/long": {"get": {"operationId": "x" * 200}},
        "/c": {"get": {}, "post": {"operationId": "get_c"}},
    }

    async def load_routes(paths):
        definitions = (await load_service(paths)).definitions
        return {name: (tool.binding["method"], tool.binding["path"]) for name, tool in definitions.items()}

    routes = await load_routes(paths)
    assert len(routes) == 9 and max(map(len, routes)) == 128
    assert {"get_orders_id", "remove_delete_orders_id", "remove_delete_users_id", "Get_a_user"} < set(routes)
    assert routes["get_c"] == ("POST", "/c") and not {"remove", "get_a_b"} & set(routes)
    assert await load_routes(dict(reversed(paths.items()))) == routes


async def test_colliding_argument_names_get_their_location_as_a_prefix(load_service, server):
    operation = build_operation(
        build_parameter("id", "path"),
        build_parameter("id", "query"),
        body=build_object(id=STRING, path_id=STRING),
    )
    service = await load_service({"/orders/{id}": {"put": operation}})
    await service.call({"path_path_id": "1", "query_id": "2", "id": "3", "path_id": "4"})
    assert server.requests[0].target == "/orders/1?id=2"
    assert json.loads(server.requests[0].body) == {"id": "3", "path_id": "4"}


async def test_all_of_is_merged_and_read_only_properties_are_removed(load_service):
    schemas = {
        "Id": STRING | {"readOnly": True},
        "Entity": build_object("id", id=build_reference("Id"), name=STRING | {"maxLength": 3}),
        "Complete": {"required": ["id", "name"]},
        "Order": {
            "allOf": [
                build_reference("Entity"),
                build_reference("Complete"),
                build_object("amount", amount=INTEGER, name={"minLength": 2}),
            ]
        },
    }
    paths = build_post(build_reference("Order"))
    paths["/batch"] = {"post": build_operation(name="nested", body=build_object(a=build_reference("Order")))}
    service = await load_service(paths, schemas=schemas)
    assert set(service.definitions["call"].input_schema["required"]) == {"name", "amount"}
    order = {"name": "ab", "amount": 1}
    assert service.accepts_arguments(order) and service.accepts_arguments({"a": order}, "nested")
    for invalid in (order | {"id": "1"}, order | {"name": "a"}, order | {"name": "abcd"}, {"amount": 1}):
        assert not service.accepts_arguments(invalid) and not service.accepts_arguments(
            {"a": invalid}, "nested"
        )


@pytest.mark.parametrize(
    ("version", "schema", "valid", "invalid"),
    [
        ("3.0.3", STRING | {"nullable": True}, [None, "a"], [1]),
        ("3.0.3", STRING | {"nullable": True, "enum": ["a"]}, [None, "a"], ["b"]),
        ("3.0.3", {"nullable": True, "allOf": [build_reference("Code")]}, [None, "a"], [1]),
        ("3.0.3", STRING, ["a"], [None]),
        ("3.0.3", INTEGER | {"minimum": 0, "exclusiveMinimum": True}, [1], [0]),
        ("3.0.3", INTEGER | {"maximum": 0, "exclusiveMaximum": False}, [0], [1]),
        ("3.0.3", INTEGER | {"maximum": 2**64 + 1}, [1], [1e20]),
        ("3.0.3", build_reference("Code") | {"maxLength": 1}, ["ab"], [1]),
        ("3.1.0", build_reference("Code") | {"maxLength": 1}, ["a"], ["ab", 1]),
        ("3.1.0", {"type": ["integer", "null"], "exclusiveMinimum": 0}, [None, 1], [0]),
        ("3.1.0", {"$ref": "#code"}, ["a"], [1]),
        ("3.1.0", {"prefixItems": [build_reference("Code")], "items": False}, [["a"]], [[1], ["a", "b"]]),
        ("3.0.3", {"type": "object", "properties": {}}, [{"any": 1}], [1]),
        ("3.0.3", build_object(nullable=STRING, example=STRING), [{"example": "a"}], [{"nullable": 1}]),
    ],
)
async def test_a_schema_keeps_its_meaning(load_service, version, schema, valid, invalid):
    schemas = {"Code": STRING | {"$anchor": "code"}}
    service = await load_service(build_post(build_object(value=schema)), version=version, schemas=schemas)
    assert [value for value in valid + invalid if service.accepts_arguments({"value": value})] == valid


async def test_a_recursive_schema_is_checked_at_every_depth(load_service):
    children = {"type": "array", "items": build_reference("Category")}
    schemas = {"Category": build_object("name", name=STRING, children=children), "Unused": STRING}
    service = await load_service(build_post(build_reference("Category")), schemas=schemas)
    assert list(service.definitions["call"].input_schema["$defs"]) == ["Category"]
    assert service.accepts_arguments({"name": "a", "children": [{"name": "b", "children": [{"name": "c"}]}]})
    assert not service.accepts_arguments(
        {"name": "a", "children": [{"name": "b", "children": [{"name": 1}]}]}
    )


async def test_subtypes_of_a_discriminated_base_type_are_accepted(load_service):
    subtypes = [build_reference("Card"), build_reference("Bank")]
    schemas = {
        "Method": build_object("kind", kind=STRING)
        | {"oneOf": subtypes, "discriminator": {"propertyName": "kind"}},
        "Card": {"allOf": [build_reference("Method"), build_object(number=INTEGER)]},
        "Bank": {"allOf": [build_reference("Method"), build_object(iban=STRING)]},
    }
    service = await load_service(build_post(build_reference("Method")), schemas=schemas)
    assert service.accepts_arguments({"body": {"kind": "Bank", "iban": "DE1"}})
    assert not service.accepts_arguments({"body": {"iban": "DE1"}})


async def test_repeated_references_do_not_expand_exponentially(load_service):
    schemas = {"S40": STRING} | {
        f"S{index}": build_object(a=build_reference(f"S{index + 1}"), b=build_reference(f"S{index + 1}"))
        for index in range(40)
    }
    service = await load_service(build_post(build_reference("S0")), schemas=schemas)
    assert len(json.dumps(service.definitions["call"].input_schema)) < 50_000


async def test_a_patch_does_not_send_defaults_and_a_post_does(load_service, server):
    body = build_object(name=STRING, private={"type": "boolean", "default": False})
    operations = {method: build_operation(name=method, body=body) for method in ("post", "patch")}
    service = await load_service({"/repos": operations})
    for method in operations:
        await service.call({"name": "a"}, method)
    bodies = [json.loads(request.body) for request in server.requests]
    assert bodies == [{"name": "a", "private": False}, {"name": "a"}]


async def test_an_optional_body_is_either_absent_or_complete(load_service, server):
    paths = build_post(build_object("amount", amount=INTEGER, note=STRING))
    paths["/orders"]["post"]["requestBody"]["required"] = False
    service = await load_service(paths)
    assert service.accepts_arguments({"amount": 1}) and not service.accepts_arguments({"note": "a"})
    await service.call({})
    assert server.requests[0].body == b"" and "Content-Type" not in server.requests[0].headers


async def test_no_argument_sets_a_reserved_or_configured_header(load_service):
    names = [
        "Host",
        "Authorization",
        "X-HTTP-Method-Override",
        "x-version",
        "Idempotency-Key",
        "X-Key",
        "X-Ok",
    ]
    service = await load_service(
        {"/a": {"post": build_operation(*(build_parameter(name, "header") for name in names))}},
        components={"securitySchemes": {"key": {"type": "apiKey", "in": "header", "name": "x-key"}}},
        settings={"headers": {"X-Version": "2"}, "idempotency_header": "Idempotency-Key"},
    )
    assert list(service.definitions["call"].input_schema["properties"]) == ["X-Ok"]


@pytest.mark.parametrize(
    ("path", "path_item", "reason"),
    [
        ("/a", {"post": build_operation(body=build_reference("Missing"))}, "Missing' has no target"),
        ("/a", {"post": build_operation(body={"$ref": "../secret.json"})}, "outside the description's"),
        ("/a", {"post": build_operation(body={"$ref": ".gateline/key.json"})}, "is hidden"),
        ("/a", {"post": build_operation(body={"$ref": "absent.yaml"})}, "cannot read absent.yaml"),
        ("/a", {"post": build_operation(body={"items": [STRING]})}, "a schema is list"),
        ("/a", {"post": build_operation(body=build_object(a=STRING), media_type="text/xml")}, "text/xml"),
        ("/a", {"get": build_operation({"$ref": "#/paths/~1a/get/parameters/0"})}, "refers to itself"),
        ("/a", {"get": build_operation(build_parameter("a", "body"))}, "'a' has an invalid `in`"),
        ("/a", {"get": build_operation(build_parameter("a", "query", style="label"))}, "style 'label'"),
        ("/a", {"get": build_operation(build_parameter("a\r\nb", "header"))}, "not a valid header name"),
        ("/a", {"get": build_operation(servers=[{"url": "https://files.invalid"}])}, "server of its own"),
        ("/a", {"get": build_operation(build_parameter("a", "query", {"pattern": "(["}))}, "/a/pattern"),
        ("/a", {"trace": build_operation()}, "credentials"),
        ("/../admin", {"get": build_operation()}, "not a valid path"),
        ("@other.invalid/", {"get": build_operation()}, "not a valid path"),
    ],
)
async def test_an_unservable_operation_is_withheld_and_the_rest_work(load_service, path, path_item, reason):
    paths = {path: path_item, "/ok": {"get": build_operation(name="ok")}}
    service = await load_service(paths, servers=[{"url": "https://shop.invalid"}])
    assert list(service.definitions) == ["ok"]
    assert reason in service.withheld["call"]


async def test_a_remote_reference_is_not_fetched(load_service, server):
    service = await load_service(build_post({"$ref": f"{server.url}/order.json"}))
    assert "never fetched" in service.withheld["call"] and server.requests == []


async def test_yaml_files_refer_to_each_other_and_have_yaml_12_meaning(tmp_path):
    files = {
        "shop.yaml": "openapi: 3.1.0\npaths:\n  /orders:\n    $ref: paths/orders.yaml\n"
        "components: {schemas: {Day: {enum: [2027-01-07]}}}",
        "paths/orders.yaml": "post:\n  operationId: call\n  responses: {200: {headers: {ETag: {}}}}\n"
        "  requestBody: {content: {application/json: {schema: {$ref: '../my%20models.yaml#/Order'}}}}",
        "my models.yaml": "Base: &base {enum: [no, on, 12:30]}\nOrder:\n  properties:\n"
        "    on: {<<: *base}\n    404: {$ref: '#/Base'}\n"
        "    day: {$ref: 'shop.yaml#/components/schemas/Day'}",
    }
    (tmp_path / "paths").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    definition = (await Service(tmp_path, None, spec="shop.yaml").load_definitions()).definitions["call"]
    words = {"enum": ["no", "on", "12:30"]}
    assert definition.input_schema["properties"] == {
        "on": words,
        "404": words,
        "day": {"enum": ["2027-01-07"]},
    }
    assert definition.binding["response_headers"] == ["etag"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot read shop.yaml"),
        ("a: [1", "cannot parse shop.yaml.*line"),
        ("openapi: 3.1.0\npaths: {}\npaths: {}", "cannot parse shop.yaml"),
        ("swagger: '2.0'", "has version '2.0': expected an OpenAPI 3.0 or 3.1"),
        ("- 1", "has no `openapi` field"),
        (json.dumps(build_description([1])), "`paths` is not an object"),
    ],
)
async def test_an_unusable_description_is_a_configuration_error(tmp_path, text, message):
    if text:
        (tmp_path / "shop.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        await Service(tmp_path, None, spec="shop.yaml").load_definitions()
