import jsonschema_rs
import pytest

from gateline.core.model_schema import to_model_schema

CARD = {"properties": {"card": {"type": "string"}}, "required": ["card"]}
IBAN = {"properties": {"iban": {"$ref": "#/oneOf/0/properties/card"}}, "required": ["iban"]}
INSTANCES = [{}, {"card": "a"}, {"card": 1}, {"iban": "a"}, {"iban": 1}, {"card": "a", "iban": "b"}]


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"properties": {"card": True, "iban": False}},
        {"oneOf": [CARD, IBAN]},
        {"$ref": "#/$defs/card", "$defs": {"card": CARD}},
        {"allOf": [CARD], "unevaluatedProperties": False},
        {"anyOf": [CARD], "additionalProperties": False},
        {"not": CARD, "if": {"required": ["iban"]}, "then": {"maxProperties": 0}},
    ],
)
def test_schema_has_no_rejected_keyword_and_accepts_the_same_arguments(schema):
    converted = to_model_schema(schema)
    assert converted["type"] == "object"
    assert not converted.keys() & {"oneOf", "anyOf", "allOf", "not", "$ref"}
    for instance in INSTANCES:
        assert jsonschema_rs.is_valid(converted, instance) == jsonschema_rs.is_valid(schema, instance), (
            instance
        )


def test_properties_of_branches_are_listed_at_the_top():
    assert list(to_model_schema({"oneOf": [CARD, IBAN]})["properties"]) == ["card", "iban"]
