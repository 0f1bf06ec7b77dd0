import copy
import json

import pytest

from gateline.core.arguments import ArgumentResolver
from gateline.core.codes import Code, Refusal
from gateline.core.validation import Validator

DRAFT_7 = "http://json-schema.org/draft-07/schema#"
DECIMAL = {"type": "string", "format": "decimal"}


def build_object(**properties):
    return {"type": "object", "properties": properties}


def resolve_arguments(schema, arguments):
    resolver, original = ArgumentResolver(schema), copy.deepcopy(arguments)
    assert resolver.validator.find_problem(arguments) is None
    values = resolver.resolve_arguments(arguments).values
    assert arguments == original
    return values


def nest_value(depth, leaf):
    for _ in range(depth):
        leaf = {"x": leaf}
    return leaf


def build_recursive_union(keyword="anyOf", leaves=(), **extra):
    member = {keyword: [{"$ref": "#/$defs/A"}, {"$ref": "#/$defs/B"}, *leaves]}
    node = build_object(x=member) | {"required": ["x"]} | extra
    return {"$defs": {"A": node, "B": node}, **node}


OPTIONS = build_object(force={"default": True})


@pytest.mark.parametrize(
    ("member", "sent", "expected"),
    [
        (OPTIONS, {}, {"force": True}),
        (OPTIONS, {"force": False}, {"force": False}),
        ({"$ref": "#/$defs/a~1b%20c"}, {}, {"force": True}),
        ({"$ref": "#options"}, {}, {"force": True}),
        ({"anyOf": [OPTIONS, {"type": "null"}]}, {}, {"force": True}),
        ({"anyOf": [OPTIONS, {"type": "null"}]}, None, None),
        ({"allOf": [OPTIONS, build_object(a={"default": 1})]}, {}, {"force": True, "a": 1}),
        ({"items": OPTIONS}, [{}, {"force": 0}], [{"force": True}, {"force": 0}]),
        ({"prefixItems": [{}, OPTIONS]}, [{}, {}, {}], [{}, {"force": True}, {}]),
        ({"additionalProperties": OPTIONS}, {"k": {}}, {"k": {"force": True}}),
        ({"patternProperties": {"^k": OPTIONS}}, {"k": {}, "j": {}}, {"k": {"force": True}, "j": {}}),
        (build_object(inner=OPTIONS | {"default": {}}), {}, {"inner": {"force": True}}),
        (
            {"oneOf": [build_object(k={"const": 1}, a={"default": 1}), build_object(k={"const": 2})]},
            {"k": 2},
            {"k": 2},
        ),
        (
            {"if": build_object(k={"const": 1}), "then": OPTIONS, "else": build_object(a={"default": 2})},
            {"k": 1},
            {"k": 1, "force": True},
        ),
        (
            {"anyOf": [build_object(x=build_object(p={})), build_object(x=OPTIONS)]},
            {"x": {"force": 1}},
            {"x": {"force": 1}},
        ),
        (DECIMAL, "-4.50", -4.5),
        (DECIMAL, "18446744073709551615", 2**64 - 1),
        (build_object(fee=DECIMAL | {"default": "0.10"}), {}, {"fee": 0.1}),
        ({"anyOf": [{"type": "number"}, {"type": "string"}]}, "9_000", 9000),
        ({"anyOf": [{"type": "number"}, {"type": "string"}]}, "all", "all"),
        ({"anyOf": [{"type": "integer"}, {"type": "string"}]}, "007", "007"),
        ({"type": "string"}, "5", "5"),
    ],
)
def test_defaults_and_decimals_are_resolved_at_any_depth(member, sent, expected):
    schema = build_object(m=member) | {"$defs": {"a/b c": OPTIONS | {"$anchor": "options"}}}
    assert resolve_arguments(schema, {"m": sent}) == {"m": expected}


def test_references_resolve_in_draft_7_and_under_an_id():
    union = {"anyOf": [{"$ref": "#/definitions/a b"}, {"type": "object", "required": ["z"]}]}
    schema = build_object(m={"items": [union]}) | {"$schema": DRAFT_7, "definitions": {"a b": OPTIONS}}
    schema = json.loads(json.dumps(schema).replace("/a b", "/a%20b"))
    for identifier in ({}, {"$id": "https://example.com/tool.json"}, {"$id": "urn:example:tool"}):
        assert resolve_arguments(schema | identifier, {"m": [{}]}) == {"m": [{"force": True}]}


def test_recursive_default_is_expanded_once():
    assert resolve_arguments(build_object(child={"$ref": "#", "default": {}}), {}) == {"child": {}}


@pytest.mark.parametrize("text", ["12345678901234567.89", "NaN", "five", "1e999999999", "1e-999999999"])
def test_decimal_that_the_policy_cannot_compare_is_refused(text):
    with pytest.raises(Refusal) as refusal:
        resolve_arguments(build_object(amount=DECIMAL), {"amount": text})
    assert (refusal.value.code, refusal.value.detail[:11]) == (Code.ARGUMENTS_INVALID, "at /amount:")


A, B = build_object(a={}), build_object(b={})


@pytest.mark.parametrize(
    ("schema", "accepted"),
    [
        (A, {"a": 1}),
        (build_object(), {}),
        (A | {"required": ["b"]}, {"a": 1, "b": 1}),
        (A | {"patternProperties": {"^b": {}}}, {"a": 1, "b": 1}),
        ({"allOf": [A, B]}, {"a": 1, "b": 1}),
        ({"anyOf": [A, B]}, {"a": 1, "b": 1}),
        (A | {"if": {"required": ["a"]}, "then": B}, {"a": 1, "b": 1}),
        (A | {"dependentSchemas": {"a": B}}, {"a": 1, "b": 1}),
        (build_object(a={}, b={}) | {"not": build_object(a={"const": 2})}, {"a": 1, "b": 1}),
    ],
)
def test_object_that_lists_properties_accepts_no_others(schema, accepted):
    nested = build_object(rows={"items": schema})
    assert resolve_arguments(schema, accepted) == accepted
    assert resolve_arguments(nested, {"rows": [accepted]}) == {"rows": [accepted]}
    with pytest.raises(Refusal) as refusal:
        resolve_arguments(nested, {"rows": [accepted | {"dry_run": True}]})
    assert refusal.value.code == Code.ARGUMENTS_INVALID
    assert refusal.value.detail.startswith("at /rows/0/")


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        A | {"additionalProperties": True},
        A | {"unevaluatedProperties": {"type": "integer"}},
        {"if": A, "then": A},
        {"not": build_object(a={"const": 2})},
    ],
)
def test_object_stays_open_if_it_says_so_or_only_a_condition_lists_properties(schema):
    assert resolve_arguments(schema, {"a": 1, "z": 1}) == {"a": 1, "z": 1}


def test_nested_object_described_by_several_branches_is_closed_as_a_whole():
    schema = {"allOf": [build_object(m=A), build_object(m=B)]}
    assert resolve_arguments(schema, {"m": {"a": 1, "b": 1}})
    with pytest.raises(Refusal):
        resolve_arguments(schema, {"m": {"a": 1, "z": 1}})


def test_tool_is_sent_no_default_that_is_null_or_that_its_schema_rejects():
    schema = build_object(
        force={"default": True},
        name={"default": None},
        limit={"minimum": 1, "default": 0},
        options=build_object(a={"default": 1}, b={"default": 2}) | {"default": {}},
    )
    resolver, options = ArgumentResolver(schema), {"a": 1, "b": 2}
    assert resolver.resolve_arguments({}).values == {
        "force": True,
        "name": None,
        "limit": 0,
        "options": options,
    }
    assert resolver.fill_defaults({}) == {"force": True, "options": options}
    exclusive = build_object(a={}, b={"default": 1}) | {"maxProperties": 1}
    assert ArgumentResolver(exclusive).fill_defaults({"a": 1}) == {"a": 1}


def test_defaults_cannot_multiply_the_size_of_a_call():
    schema = build_object(rows={"items": build_object(note={"default": "x" * 10_000})})
    with pytest.raises(Refusal) as refusal:
        resolve_arguments(schema, {"rows": [{}] * 1000})
    assert refusal.value.code == Code.TOO_LARGE


def test_real_calls_stay_valid_with_their_defaults(shared_data):
    lines = (shared_data / "tool-calls/open.jsonl").read_bytes().splitlines()
    calls = [call for call in map(json.loads, lines) if call["valid"]]
    for call in calls:
        resolver = ArgumentResolver(call["tool"]["input_schema"])
        assert resolver.validator.find_problem(resolver.fill_defaults(call["arguments"])) is None, call["id"]
    assert len(calls) == 874


# At these sizes, an exponential or a quadratic check does not end within the suite's timeout.


@pytest.mark.parametrize("keyword", ["anyOf", "oneOf"])
@pytest.mark.parametrize("extra", [{}, {"additionalProperties": False}, {"unevaluatedProperties": False}])
def test_invalid_value_under_a_recursive_union_is_refused(keyword, extra):
    problem = Validator(build_recursive_union(keyword, **extra)).find_problem(nest_value(60, 1))
    assert problem.startswith("at /x: the value is not valid under any of the schemas")


def test_unlisted_property_under_a_recursive_union_is_refused():
    schema = build_recursive_union(leaves=[{"type": "null"}])
    assert resolve_arguments(schema, nest_value(60, None)) == nest_value(60, None)
    with pytest.raises(Refusal):
        resolve_arguments(schema, nest_value(60, {"x": None, "dry_run": True}))


def test_unique_items_takes_linear_time_on_large_integers():
    validator, numbers = Validator({"uniqueItems": True}), [2**63 + index for index in range(100_000)]
    assert validator.find_problem(numbers) is None
    assert "non-unique" in validator.find_problem([*numbers, 2**63])


@pytest.mark.parametrize(
    ("items", "is_unique"),
    [([1, 1.0], False), ([{"a": 1, "b": [2]}, {"b": [2.0], "a": 1}], False), ([1, True, "1", [1]], True)],
)
def test_unique_items_compares_json_values(items, is_unique):
    assert (Validator({"uniqueItems": True}).find_problem(items) is None) == is_unique


def test_calls_of_one_shape_are_each_resolved_by_their_own_values():
    amount = {"type": "string", "format": "decimal"}
    decimal_resolver = ArgumentResolver({"properties": {"amount": amount, "fee": {"default": 1}}})
    conditional_resolver = ArgumentResolver(
        {
            "properties": {"kind": {"type": "string"}},
            "if": {"properties": {"kind": {"const": "wire"}}},
            "then": {"properties": {"fee": {"default": 5}}},
        }
    )
    plain_resolver = ArgumentResolver({"properties": {"kind": {}, "fee": {"default": 1}}})
    for resolver, arguments, expected in [
        (decimal_resolver, {"amount": "1.5"}, {"amount": 1.5, "fee": 1}),
        (decimal_resolver, {"amount": "2"}, {"amount": 2, "fee": 1}),
        (conditional_resolver, {"kind": "cash"}, {"kind": "cash"}),
        (conditional_resolver, {"kind": "wire"}, {"kind": "wire", "fee": 5}),
        (plain_resolver, {"kind": "cash"}, {"kind": "cash", "fee": 1}),
        (plain_resolver, {"kind": "wire"}, {"kind": "wire", "fee": 1}),
    ]:
        assert resolver.resolve_arguments(arguments).values == expected


@pytest.mark.parametrize("name", ["Stock", "STOCK", "\N{LATIN SMALL LETTER LONG S}toc\N{KELVIN SIGN}"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_an_open_object_refuses_a_listed_name_in_another_case(name, is_nested):
    item = build_object(stock={"type": "integer"}) | {"additionalProperties": True}
    schema = build_object(items={"type": "array", "items": item}) if is_nested else item

    def wrap_item(value):
        return {"items": [value]} if is_nested else value

    assert resolve_arguments(schema, wrap_item({"stock": 1, "Note": 2})) == wrap_item({"stock": 1, "Note": 2})
    with pytest.raises(Refusal) as raised:
        resolve_arguments(schema, wrap_item({"stock": 1, name: 5000}))
    assert raised.value.code is Code.ARGUMENTS_INVALID and "as 'stock'" in raised.value.detail
