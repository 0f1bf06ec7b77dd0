"""The files in schemas/ are generated from the Python types, and accept what those types decode."""

from typing import Annotated, Literal

import fastjsonschema
import msgspec
import pytest

from scripts.generate_schemas import SCHEMA_DIRECTORY, SCHEMA_TYPES, render_schema
from scripts.json_schema import build_schema


@pytest.mark.parametrize("file_name", SCHEMA_TYPES)
def test_schema_file_is_up_to_date(file_name):
    actual = (SCHEMA_DIRECTORY / file_name).read_text("utf-8")
    assert actual == render_schema(file_name), "run `python -m scripts.generate_schemas`"


class Message(msgspec.Struct, tag_field="kind", forbid_unknown_fields=True):
    v: Literal[1]
    """The format
    version."""


class Opened(Message, tag="opened"):
    interval: tuple[int, str]
    label: Annotated[str, msgspec.Meta(max_length=2)] | None = None


class Closed(Message, tag="closed"):
    cause: Opened | None = None


OPENED = {"kind": "opened", "v": 1, "interval": [1, "a"]}


@pytest.mark.parametrize(
    ("document", "is_valid"),
    [
        (OPENED, True),
        (OPENED | {"label": None}, True),
        (OPENED | {"label": "abc"}, False),
        (OPENED | {"interval": ["a", 1]}, False),
        (OPENED | {"interval": [1, "a", 2]}, False),
        (OPENED | {"v": 2}, False),
        (OPENED | {"unknown": 1}, False),
        (OPENED | {"kind": "closed"}, False),
        ({"kind": "closed", "v": 1, "cause": OPENED}, True),
        ({"kind": "closed", "v": 1, "cause": {}}, False),
    ],
)
def test_schema_accepts_exactly_what_the_type_decodes(document, is_valid):
    validate = fastjsonschema.compile(build_schema({"^call/": Opened | Closed}), use_default=False)
    if is_valid:
        validate({"call/1": document})
        msgspec.convert(document, Opened | Closed)
    else:
        with pytest.raises(fastjsonschema.JsonSchemaValueException):
            validate({"call/1": document})
        with pytest.raises(msgspec.ValidationError):
            msgspec.convert(document, Opened | Closed)


def test_inherited_attribute_docstring_becomes_the_description():
    assert build_schema(Closed)["properties"]["v"] == {"description": "The format version.", "const": 1}
