"""Every kind of callable, parameter and output either works or is refused by name."""

import dataclasses
import enum
import functools
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import PurePosixPath
from typing import Annotated, Literal, NamedTuple, NewType, NotRequired, TypedDict, Unpack
from uuid import UUID

import pytest
from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, SecretBytes

from gateline import Call, ToolRegistry, tool
from gateline.testing import Sandbox
from gateline.tools import ToolDefinitionError

read_tool = tool(capability="test", side_effect="READ")
PNG, PNG_TEXT = b"\x89PNG", "iVBORw=="
ALLOW = 'package gateline\n\ndecision := {"effect": "ALLOW"}\n'


async def call_once(declared_tool, arguments):
    async with Sandbox(ToolRegistry([declared_tool])) as sandbox:
        return await sandbox.call(declared_tool.name, arguments)


def add(left: int, /, right: int = 2, *, call: Call, scale: int = 1) -> list:
    """Add two numbers."""
    return [(left + right) * scale, call.tenant]


class Adder:
    """Add two numbers."""

    async def __call__(self, call: Call, left: int, right: int = 2, /) -> list:
        return [left + right, call.tenant]

    add = staticmethod(add)

    @classmethod
    def add_in_class(cls, left: int, call: Call) -> list:
        """Add two numbers."""
        return add(left, call=call)


@pytest.mark.parametrize(
    "function",
    [add, functools.partial(add, scale=1), Adder(), Adder.add_in_class],
)
async def test_callable_runs_with_positional_only_and_call_parameters(function):
    declared_tool = read_tool(function)
    assert declared_tool.description == "Add two numbers."
    assert (await call_once(declared_tool, {"left": 1})).output.unwrap_untrusted() == [3, "acme"]


async def test_caller_cannot_override_what_a_partial_binds():
    def query(connection, text: str, table=None):
        return [connection, text, table]

    declared_tool = read_tool(functools.partial(query, "db", table="public"))
    assert list(declared_tool.input_schema["properties"]) == ["text"]
    assert (await call_once(declared_tool, {"text": "a", "table": "secret"})).code == "arguments_invalid"
    assert (await call_once(declared_tool, {"text": "a"})).output.unwrap_untrusted() == ["db", "a", "public"]


@pytest.mark.parametrize("header", ["", "from __future__ import annotations"])
async def test_names_imported_only_for_type_checking(header):
    namespace = {}
    source = "def get(number: int, call: Call) -> list[frames.Frame]: return [number]\ndef put(row: Row): ..."
    exec(f"{header}\n{source}", namespace)
    assert (await call_once(read_tool(namespace["get"]), {"number": 1})).output.unwrap_untrusted() == [1]
    with pytest.raises(ToolDefinitionError, match=r"tool 'put': .*argument 'row'.*'Row' is not defined"):
        read_tool(namespace["put"])


class Options(TypedDict):
    size: int
    label: NotRequired[str]


class Opaque: ...


type Missing = list[Undefined]  # noqa: F821


def take_args(*numbers: int): ...
def take_keywords(**options: Unpack[Options]): ...
def take_opaque(count: int, handle: Opaque): ...
def take_missing(rows: Missing): ...


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (take_args, "'numbers' is variadic"),
        (take_keywords, "'options' is variadic"),
        (take_opaque, "argument 'handle' has no JSON form"),
        (take_missing, "argument 'rows'"),
        (Adder.__call__, "'self' is not bound"),
        (Adder, "instance that has __call__, not <class"),
        (max, "tool 'max': its signature cannot be read"),
    ],
)
def test_unsupported_callable_is_refused_by_name(function, expected):
    with pytest.raises(ToolDefinitionError, match=expected):
        read_tool(function)


class Color(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Attachment:
    data: bytes


class Upload(BaseModel):
    default: bytes
    encoded: Base64Bytes = b""


class TextUpload(BaseModel):
    model_config = ConfigDict(val_json_bytes="utf8")
    data: bytes


class Point(NamedTuple):
    x: int
    y: int


type Blob = bytes
type Pair[T] = tuple[T, T]
type Tree = list[Tree] | int
NOON = datetime(2027, 1, 7, 12, 0, 0, 120_000, UTC)
KEY_VALUES = [
    (datetime, NOON),
    (datetime, NOON.replace(microsecond=0)),
    (date, NOON.date()),
    (time, time(12, tzinfo=UTC)),
    (timedelta, timedelta(days=1, seconds=90)),
    (UUID, UUID(int=7)),
    (Decimal, Decimal("1.5")),
    (Color, Color.RED),
    (PurePosixPath, PurePosixPath("a/b")),
    (NewType("OrderId", str), "A1"),
    (Literal["a", 1], 1),
    (Pair[int], (1, 2)),
    (bytes, b"\xfb\xff\xfe"),
    (Blob, PNG),
    (Annotated[bytes, Field(min_length=4, max_length=4)], PNG),
    (Base64Bytes, PNG),
]
OTHER_VALUES = [
    (Options, {"size": 1}),
    (Point, Point(1, 2)),
    (Tree, [[1], 2]),
    (frozenset[int], frozenset({1, 2})),
    (Attachment, Attachment(PNG)),
    (Upload, Upload(default=PNG)),
    (dict[str, list[bytes | None]], {"type": [PNG, None]}),
]


async def test_python_values_reach_the_tool_unchanged_and_work_as_keys():
    received, tools = [], []
    for index, (annotation, _) in enumerate(KEY_VALUES + OTHER_VALUES):

        def store(value: annotation) -> None:  # Evaluated by `tool`, in this iteration.
            received.append(value)

        key = ["value"] if index < len(KEY_VALUES) else "CALLER"
        tools.append(
            tool(name=f"store{index}", capability="test", side_effect="WRITE", idempotency_key=key)(store)
        )
    async with Sandbox(ToolRegistry(tools), ALLOW) as sandbox:
        for declared_tool, (annotation, value) in zip(tools, KEY_VALUES + OTHER_VALUES, strict=True):
            result = await sandbox.call(declared_tool.name, {"value": value}, idempotency_key="key")
            assert result.ok, (annotation, result.for_model())
            assert received.pop() == value


async def test_bytes_are_base64_unless_a_type_declares_its_encoding():
    @read_tool
    def upload(
        data: Annotated[bytes, Field(description="The file.")],
        model: Upload,
        text: TextUpload,
        secret: SecretBytes,
        fallback: bytes = PNG,
    ) -> bool:
        values = data, model.default, model.encoded, secret.get_secret_value(), fallback
        return values == (PNG,) * 5 and text.data == b"abc"

    properties = upload.input_schema["properties"]
    assert {"contentEncoding": "base64", "description": "The file."}.items() <= properties["data"].items()
    assert properties["fallback"]["default"] == PNG_TEXT
    model = {"default": PNG_TEXT, "encoded": PNG_TEXT}
    arguments = {"data": PNG_TEXT, "model": model, "text": {"data": "abc"}, "secret": PNG_TEXT}
    result = await call_once(upload, arguments)
    assert result.ok, result.for_model()
    assert result.output.unwrap_untrusted() is True
    for text in ("hello!", "iVBORw", "iVBORx=="):
        refused = await call_once(upload, arguments | {"data": text})
        assert "/data" in refused.for_model()
        assert "base64" in refused.for_model()
