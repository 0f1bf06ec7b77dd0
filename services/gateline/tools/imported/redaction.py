"""Finds secrets in JSON values: as plain text, escaped for a URL, JSON or HTML, and inside base64."""

import base64
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from html.entities import codepoint2name
from typing import Any

_REDACTED = "[redacted]"
_MIN_SECRET_LENGTH = 4
_MIN_BASE64_LENGTH = 7
_MIN_COOKIE_LENGTH = 12
"""Shorter texts would match by chance, or are settings such as a language."""
_ORDINARY_WORD = re.compile(r"[A-Za-z][a-z]{0,10}|[A-Z]{1,11}|[0-9]{1,11}")


class Redactor:
    """A secret that is an ordinary word or number matches only as a whole word."""

    def __init__(self, secrets: Iterable[str]) -> None:
        patterns_by_text: dict[str, str] = {}
        for secret in secrets:
            if len(secret) >= _MIN_SECRET_LENGTH:
                patterns_by_text |= {text: _build_pattern(text) for text in _iterate_base64_forms(secret)}
                is_word = is_ordinary_word(secret)
                patterns_by_text[secret] = rf"\b{secret}\b" if is_word else _build_pattern(secret)
        # The longest first, since one secret may contain another.
        texts = sorted(patterns_by_text, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(patterns_by_text.__getitem__, texts))) if texts else None

    def redact_value(self, value: Any) -> Any:
        """Return the JSON `value` with each secret replaced, in keys too."""
        if self._pattern is None:
            return value
        match value:
            case str():
                return self._pattern.sub(_REDACTED, value)
            case dict():
                return {self.redact_value(key): self.redact_value(item) for key, item in value.items()}
            case list():
                return [self.redact_value(item) for item in value]
            case int() if not isinstance(value, bool) and self._pattern.fullmatch(str(value)):
                return _REDACTED
        return value


def is_ordinary_word(text: str) -> bool:
    """Whether `text` is a word or a number, such as `postgres`, that also occurs where it is no secret."""
    return bool(_ORDINARY_WORD.fullmatch(text))


def split_credential(credential: str) -> set[str]:
    """Return `credential` and its secret parts: the token after a scheme, a password, or cookies' values."""
    scheme, _, token = credential.rpartition(" ")
    parts = {credential, token}
    if scheme.lower() == "basic":
        with suppress(ValueError):
            parts.add(token := base64.b64decode(token, validate=True).decode())
    parts.add(token.partition(":")[2])
    cookie_values = (pair.partition("=")[2].strip() for pair in credential.split(";"))
    return parts | {value for value in cookie_values if len(value) >= _MIN_COOKIE_LENGTH}


def _iterate_base64_forms(secret: str) -> Iterator[str]:
    """Yield its encoding, and the characters that it alone determines at each offset in longer data."""
    content = secret.encode(errors="replace")
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        forms = [encode(content)]
        for offset in range(3):
            start, end = (8 * offset + 5) // 6, 8 * (offset + len(content)) // 6
            forms.append(encode(bytes(offset) + content)[start:end])
        yield from (form.decode() for form in forms if len(form) >= _MIN_BASE64_LENGTH)


def _build_pattern(text: str) -> str:
    return "".join(map(_build_character_pattern, text))


def _build_character_pattern(character: str) -> str:
    """Encoders differ in which punctuation they escape, so each character may be escaped or not."""
    if character.isascii() and character.isalnum():
        return character
    code = ord(character)
    escapes = [
        "".join(f"%(?:25)?{byte:02x}" for byte in character.encode(errors="replace")),
        rf"\\u{code:04x}",
        re.escape(json.dumps(character)[1:-1]),
        f"&#(?:0*{code}|x0*{code:x});",
    ]
    if code in codepoint2name:
        escapes.append(f"&{codepoint2name[code]};")
    escapes += {"/": [r"\\/"], " ": [r"\+"]}.get(character, [])
    return f"(?i:{'|'.join(escapes)}|{re.escape(character)})"
