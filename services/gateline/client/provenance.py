"""Traces a call's argument values to their sources. This is a heuristic for the policy, not a proof."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from gateline.client.result import Result
from gateline.core.untrusted import Untrusted

_WORD = re.compile(r"[^\W_]+")
_NUMBER = re.compile(r"(?<![\d.])\d+(?:,\d{3})*(?:\.\d+)?")
_SIGNED_NUMBER = re.compile(rf"((?<!\w)[-\u2212][$€£]?)?({_NUMBER.pattern})")
_ADDRESS = re.compile(r"\w[@.]\w|\d")
_SURROUNDING_PUNCTUATION = "\"'`()[]{}<>,.;:!?"
_MIN_DISTINCTIVE_LENGTH = 6
"""A value with at least this many letters and digits matches regardless of spacing and punctuation."""
_MAX_LOOKUPS = 500


class Provenance:
    """The text that a model has seen in one conversation. Pass it to `Gateway.call` or to an adapter."""

    def __init__(self, request: str = "") -> None:
        self._request = ""
        self._requested_numbers: set[Decimal] = set()
        self._sources: defaultdict[str, _SourceIndex] = defaultdict(_SourceIndex)
        self.add_request(request)

    def add_request(self, request: str) -> None:
        """Add trusted text: a message from the user, or the harness's instructions."""
        if not isinstance(request, str):
            raise TypeError(f"`request` must be a str, not {type(request).__name__}")
        # Values are matched with their whitespace collapsed, so none can span the line break.
        self._request += " ".join(request.lower().split()) + "\n"
        self._requested_numbers |= {
            Decimal(("-" if sign else "") + digits.replace(",", ""))
            for sign, digits in _SIGNED_NUMBER.findall(request)
        }

    def add_result(self, tool: str, result: Result) -> None:
        """Index the output and detail of a call to `tool`."""
        for part in (result.output, result.detail):
            if part is not None:
                self.add_untrusted(Untrusted(part.unwrap_untrusted(), f"tool:{tool[:128]}"))

    def add_untrusted(self, item: Untrusted[Any]) -> None:
        """Index `item`, which the model has been shown, under its source."""
        source_index = self._sources[item.source]
        for leaf in _iter_leaves(item.unwrap_untrusted()):
            if _is_traceable(leaf):
                source_index.add_text(str(leaf))

    def classify_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Build the policy's `input.context.provenance`. It contains argument names, but no values."""
        sources, requested = {}, []
        for name, value in arguments.items():
            unrequested = [leaf for leaf in _iter_leaves(value) if not self._is_in_request(leaf)]
            if not unrequested:
                requested.append(name)
            elif matching_sources := self._find_sources(list(filter(_is_traceable, unrequested))):
                sources[name] = matching_sources
        return {
            "untrusted": sorted(sources),
            "requested": sorted(requested),
            "sources": sources,
            "read_untrusted": bool(self._sources),
        }

    def _find_sources(self, leaves: list[str | float]) -> list[str]:
        addresses = {word for leaf in leaves if isinstance(leaf, str) for word in _iter_addresses(leaf)}
        if len(leaves) + len(addresses) > _MAX_LOOKUPS:
            # Report every source, so that padding can neither hide a value nor stall the loop.
            return sorted(self._sources)
        search_values = [*leaves, *(word for word in addresses if not self._is_in_request(word))]
        return sorted(
            source
            for source, source_index in self._sources.copy().items()  # Another thread may add one.
            if any(map(source_index.contains_value, search_values))
        )

    def _is_in_request(self, value: object) -> bool:
        """Match strictly, unlike in untrusted text: a homoglyph or a partial address does not match."""
        if isinstance(value, int | float) and not isinstance(value, bool):
            return Decimal(value if isinstance(value, int) else repr(value)) in self._requested_numbers
        text = " ".join((value if isinstance(value, str) else json.dumps(value)).lower().split())
        if not text or text not in self._request:
            return False
        no_minus_pattern = r"(?<![-\u2212])" if text[0].isdigit() else ""
        pattern = rf"{no_minus_pattern}(?<![\w@])(?<!\w[.-]){re.escape(text)}(?![\w@]|[.-]\w)"
        return re.search(pattern, self._request) is not None


class _SourceIndex:
    """The text of one source, normalized for substring and number lookups."""

    def __init__(self) -> None:
        self._spaced_text, self._joined_text = bytearray(), bytearray()
        self._numbers: set[Decimal] = set()

    def add_text(self, text: str) -> None:
        words = _split_words(text)
        self._spaced_text += f" {' '.join(words)} \n".encode()
        self._joined_text += f"{''.join(words)}\n".encode()
        self._numbers |= _extract_numbers(text)

    def contains_value(self, value: str | float) -> bool:
        if not isinstance(value, str):
            return _to_absolute_decimal(value) in self._numbers
        words = _split_words(value)
        if len(joined := "".join(words)) >= _MIN_DISTINCTIVE_LENGTH:
            return joined.encode() in self._joined_text
        return bool(words) and f" {' '.join(words)} ".encode() in self._spaced_text


def _iter_leaves(value: Any) -> Iterator[Any]:
    """Yield every scalar and empty container in the JSON `value`, including object keys."""
    stack = [value]
    while stack:
        item = stack.pop()
        if isinstance(item, Mapping):
            stack += [*item, *item.values()]
            if not item:
                yield {}
        elif isinstance(item, list | tuple):
            stack += item
            if not item:
                yield []
        else:
            yield item if item is None or isinstance(item, int | float) else str(item)


def _is_traceable(leaf: object) -> bool:
    """Only strings and numbers can be traced to a source."""
    return isinstance(leaf, str | int | float) and not isinstance(leaf, bool)


def _split_words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def _iter_addresses(text: str) -> Iterator[str]:
    """Yield the URLs, email addresses and account numbers in `text`."""
    for word in text.split():
        if len(word := word.strip(_SURROUNDING_PUNCTUATION)) >= _MIN_DISTINCTIVE_LENGTH and _ADDRESS.search(
            word
        ):
            yield word
            # Also yield the host, since an exfiltration URL differs from the URL that the attacker supplied.
            yield word.split("://")[-1].split("/")[0].split("?")[0].removeprefix("www.")


def _extract_numbers(text: str) -> set[Decimal]:
    return {Decimal(number.replace(",", "")) for number in _NUMBER.findall(text)}


def _to_absolute_decimal(number: float) -> Decimal:
    return (Decimal(number) if isinstance(number, int) else Decimal(repr(number))).copy_abs()
