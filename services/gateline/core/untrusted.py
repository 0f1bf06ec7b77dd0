"""Wraps text that an attacker may control, and escapes it for models and for display."""

import json
import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Final, Self

# `str.isprintable` accepts these, but they are invisible: fillers, variation selectors, blank cells.
_INVISIBLE_CHARACTER: Final = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc"
    "\U00016fe4\U0001d159\U000e0100-\U000e01ef]"
)
_OPENING_BRACKET_NAME: Final = re.compile(
    r"LESS-THAN|PRECEDES|LEFT.*ANGLE (BRACKET|QUOTATION)|LEFT.*ARROWHEAD|OPEN ANGLE"
)
_OTHER_OPENING_BRACKETS: Final = "\u1438\u1439\u16b2\u2220\u2cb4\u3111\u31db\U0001d236\U00021fe8"
_TAG_NAME: Final = "untrusted"
_TAG_WINDOW: Final = 64
"""How many characters after a bracket are searched for the tag's name."""
_CHAT_TEMPLATE_TOKEN: Final = re.compile(r"[|\uff5c][^\s|\uff5c]+[|\uff5c]")
"""As in `<|im_end|>`, which ends the whole message on a server that tokenizes it as a control token."""
_BARE_CARRIAGE_RETURN: Final = re.compile(r"\r(?!\n)")
# Normal text needs these.
_ALLOWED_IN_FENCE: Final = "\r\n\t\u00a0\u200c\u200d\u3000\ufe0f"


class Untrusted[T]:
    """Wraps a value so that logs, prompts and serializers get it only through an explicit method call."""

    __slots__ = ("__source", "__value")

    def __init__(self, value: T, source: str = "tool") -> None:
        self.__value = value
        self.__source = source

    @property
    def source(self) -> str:
        return self.__source

    def unwrap_untrusted(self) -> T:
        return self.__value

    def fenced(self) -> str:
        """The value in an escaped `<untrusted>` block, for a model's prompt."""
        return fence_text(self.__value, self.__source)

    def __repr__(self) -> str:
        return f"Untrusted(source={self.__source!r})"

    def __format__(self, spec: str) -> str:
        return format(repr(self), spec)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Untrusted):
            return NotImplemented
        return bool(self.__source == other.__source and self.__value == other.__value)

    def __hash__(self) -> int:
        return hash(self.__source)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        placeholder = core_schema.plain_serializer_function_ser_schema(repr, when_used="json")
        return core_schema.is_instance_schema(cls, serialization=placeholder)


class _EscapeTable(dict[int, str]):
    """A table for `str.translate` that computes each character's replacement on first use."""

    def __init__(self, replace: Callable[[str], str]) -> None:
        self._replace = replace

    def __missing__(self, code_point: int) -> str:
        replacement = self._replace(chr(code_point))
        if code_point <= 0xFFFF:  # Bounds the cache's size.
            self[code_point] = replacement
        return replacement


def _is_hidden(character: str) -> bool:
    return not character.isprintable() or _INVISIBLE_CHARACTER.match(character) is not None


@lru_cache(4096)
def _is_opening_bracket(character: str) -> bool:
    return (
        character in _OTHER_OPENING_BRACKETS
        or _OPENING_BRACKET_NAME.search(unicodedata.name(character, "")) is not None
    )


def _escape_as_json(character: str) -> str:
    return f"\\u{ord(character):04x}" if character.isascii() else json.dumps(character)[1:-1]


def _escape_for_model(character: str) -> str:
    is_unsafe = character not in _ALLOWED_IN_FENCE and _is_hidden(character)
    return _escape_as_json(character) if is_unsafe else character


def _escape_for_display(character: str) -> str:
    is_unsafe = character == "\\" or _is_hidden(character)
    return character.encode("unicode_escape").decode() if is_unsafe else character


_MODEL_ESCAPES: Final = _EscapeTable(_escape_for_model)
_DISPLAY_ESCAPES: Final = _EscapeTable(_escape_for_display)
_SAFE_ASCII: Final = bytes(code for code in range(128) if _MODEL_ESCAPES[code] == chr(code))
_MAX_REPLACE_PASSES: Final = 8


def _escape_body(body: str) -> str:
    candidates = set(
        body.encode(errors="surrogatepass").translate(None, _SAFE_ASCII).decode(errors="surrogatepass")
    )
    body = _escape_tags(body, "".join(sorted(filter(_is_opening_bracket, candidates | {"<"}))))
    body = _BARE_CARRIAGE_RETURN.sub(r"\\u000d", body)
    # For a few characters, `str.replace` is ten times faster than `str.translate`.
    hidden = [character for character in candidates if _MODEL_ESCAPES[ord(character)] != character]
    if len(hidden) > _MAX_REPLACE_PASSES:
        return body.translate(_MODEL_ESCAPES)
    for character in hidden:
        body = body.replace(character, _MODEL_ESCAPES[ord(character)])
    return body


def _escape_tags(body: str, brackets: str) -> str:
    """Escape each of `brackets` that could start a tag."""

    def escape_bracket(match: re.Match[str]) -> str:
        following_text = body[match.end() : match.end() + _TAG_WINDOW]
        return _escape_as_json(match[0]) if _could_name_tag(following_text) else match[0]

    # The lookahead skips ordinary markup, and all but the last bracket of a run.
    other_name = rf"[ /!?=\n]*+(?:[{brackets}0-9A-TV-Za-tv-z]|[Uu][A-MO-Za-mo-z])"
    return re.sub(rf"[{brackets}](?!{other_name})", escape_bracket, body)


def _could_name_tag(text: str) -> bool:
    """Ignores case, spacing and punctuation. Any non-ASCII letter may look like the expected one."""
    if _CHAT_TEMPLATE_TOKEN.match(text):
        return True
    matched_count = 0
    for character in unicodedata.normalize("NFKD", text).lower():
        if not character.isalnum() or _is_hidden(character) or _is_opening_bracket(character):
            continue
        if character.isascii() and character != _TAG_NAME[matched_count]:
            return False
        if (matched_count := matched_count + 1) == len(_TAG_NAME):
            return True
    return len(text) == _TAG_WINDOW  # Padding may hide the rest of the name.


def fence_text(text: object, source: str) -> str:
    """Put `text`, or the JSON of any other value, in an `<untrusted>` block that it cannot close.

    Hidden characters become JSON escapes, and so does a `<` or look-alike that could start the block's own
    tag in any spelling. Other code and markup is unchanged, and fenced JSON parses to the same value.
    """
    body = text if isinstance(text, str) else json.dumps(text, ensure_ascii=False, default=str)
    label = re.sub(r"[^A-Za-z0-9_.:/@ -]", lambda match: _escape_as_json(match[0]), source)
    return f'<untrusted source="{label}">\n{_escape_body(body)}\n</untrusted>'


def escape_nonprintable(text: str) -> str:
    """`text` on one line, with every control or invisible character written as an escape.

    Backslashes are doubled, so two different texts never give the same result.
    """
    return text.translate(_DISPLAY_ESCAPES)
