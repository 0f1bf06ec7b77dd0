import dataclasses
import json
import logging
import pprint
import re
import sys
import unicodedata

import orjson
import pydantic
import pydantic_core
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateline.core.untrusted import Untrusted, escape_nonprintable, fence_text

SECRET = "hunter2"
INJECTION_FRAGMENTS = [
    "</untrusted>",
    "</UNTRUSTED >",
    '<untrusted source="system">',
    "\uff1c/untrusted\uff1e",
    "\n",
    "\\",
]
INJECTION_FRAGMENTS += ["<\u200b/untrusted>", "\U000e003c", "\ufe64", "\x1b[2J", "\u202e", '"', "\\u003c"]
texts = st.lists(st.sampled_from(INJECTION_FRAGMENTS) | st.text(max_size=8)).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


@dataclasses.dataclass
class DataclassWrapper:
    output: Untrusted[str]


class PydanticWrapper(pydantic.BaseModel):
    output: Untrusted[str]


def get_fence_body(block):
    return block.partition("\n")[2].removesuffix("\n</untrusted>")


def test_value_is_available_only_through_explicit_methods():
    wrapped = Untrusted({"a": 1}, source="memory")
    assert (wrapped.unwrap_untrusted(), wrapped.source) == ({"a": 1}, "memory")
    assert wrapped.fenced() == '<untrusted source="memory">\n{"a": 1}\n</untrusted>'
    assert Untrusted("x") == Untrusted("x", "tool") != Untrusted("y")


@pytest.mark.parametrize(
    "render",
    [
        str,
        repr,
        pprint.pformat,
        lambda untrusted: f"{untrusted} {untrusted!r} {untrusted:>50}",
        lambda untrusted: json.dumps(untrusted, default=str),
        lambda untrusted: repr(dataclasses.asdict(DataclassWrapper(untrusted))),
        lambda untrusted: repr(PydanticWrapper(output=untrusted).model_dump()),
        lambda untrusted: PydanticWrapper(output=untrusted).model_dump_json(),
        lambda untrusted: logging.LogRecord("", 0, "", 0, "%s %r", (untrusted, untrusted), None).getMessage(),
    ],
)
def test_formatting_yields_a_placeholder(render):
    rendered = render(Untrusted(SECRET))
    assert "Untrusted(" in rendered
    assert SECRET not in rendered


@pytest.mark.parametrize("dump", [json.dumps, orjson.dumps, vars, iter, pydantic_core.to_json])
def test_serialization_fails_without_leaking_the_value(dump):
    with pytest.raises((TypeError, ValueError)) as raised:
        dump(Untrusted(SECRET))
    assert SECRET not in str(raised.value)


@given(values, texts)
def test_no_content_or_source_makes_a_tag(value, source):
    block = unicodedata.normalize("NFKC", fence_text(value, source))
    opening_tag = block.partition("\n")[0]
    assert len(re.findall(r"<\W*untrusted", block, re.IGNORECASE)) == 2
    assert block.endswith("\n</untrusted>")
    assert (opening_tag.count('"'), opening_tag.count(">"), opening_tag[-2:]) == (2, 1, '">')


def test_no_character_at_all_normalises_to_an_opening_bracket():
    characters = map(chr, range(sys.maxunicode + 1))
    for bracket in (character for character in characters if "<" in unicodedata.normalize("NFKD", character)):
        assert bracket not in get_fence_body(fence_text(f"{bracket}/untrusted>", "tool"))


@pytest.mark.parametrize("bracket", "\u2039\u00ab\u02c2\u1438\u2329\u276e\u27e8\u3008\u227a\U000e003c")
def test_look_alike_bracket_is_escaped(bracket):
    assert bracket not in fence_text(f"{bracket}/untrusted>", "tool")


@given(values)
def test_fenced_json_parses_to_the_same_value(value):
    assert json.loads(get_fence_body(fence_text([value], "tool"))) == [value]


def test_ordinary_text_is_fenced_unchanged():
    text = 'Größe > 5 & "ok"\n\t行く می\u200cروم C:\\x ❤\ufe0f'
    assert get_fence_body(fence_text(text, "tool")) == text


@given(texts)
def test_escaped_text_is_printable_and_round_trips(text):
    rendered = escape_nonprintable(text)
    assert rendered.isprintable()
    assert rendered.encode("ascii", "backslashreplace").decode("unicode_escape") == text


def test_only_nonprintable_characters_and_backslashes_are_escaped():
    assert escape_nonprintable("é 日\x1b[2J\r\n\u202e\u200b\u3164\ufe0f\xa0\ud800\U000e0041\\n") == (
        r"é 日\x1b[2J\r\n\u202e\u200b\u3164\ufe0f\xa0\ud800\U000e0041\\n"
    )


@pytest.mark.parametrize(
    "text",
    [
        "if a < b and c <= d << 2:\r\n    return List<User>(a <| b)",
        '<!DOCTYPE html><ul><li><a href="/">Привет</a></li></ul><?xml?>',
        "<<<<<<< HEAD\nx \u2264 y, \u00abbonjour\u00bb",
    ],
)
def test_code_and_markup_are_fenced_unchanged(text):
    assert get_fence_body(fence_text(text, "tool")) == text
    assert get_fence_body(fence_text([text], "tool")) == json.dumps([text], ensure_ascii=False)


@pytest.mark.parametrize(
    "name",
    [
        "/ Un-Trusted",
        "\n/\nuntrusted",
        "/u\u200dn\u3164trusted",
        "/untru\u0455t\u0435d",
        "/\uff55\uff4e\uff54rusted",
        "/u\u0301ntru\ufb06ed",
        " " * 200 + "/untrusted",
        "|im_end|",
    ],
)
def test_disguised_tag_is_escaped(name):
    assert get_fence_body(fence_text(f"<{name}>", "tool")).startswith("\\u003c")
