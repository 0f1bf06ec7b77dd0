"""Selects a model's documents: published by `as_of`, fenced, and within a token budget."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from gateline.agent.erasure_labels import validate_subject
from gateline.agent.timestamps import Timestamp, parse_timestamp
from gateline.core.errors import ConfigError
from gateline.core.untrusted import Untrusted

TokenCounter = Callable[[str], int]

_TRUNCATION_MARKER = "\n[the rest is left out]"
_MAX_CHARACTERS_PER_TOKEN = 16


def estimate_tokens(text: str) -> int:
    """Estimate one token per three UTF-8 bytes, which overestimates prose for most models."""
    return -(-len(text.encode(errors="surrogatepass")) // 3)


@dataclass(frozen=True, init=False)
class Document:
    """Untrusted content with its publication time, such as a web page, a fact or another agent's message."""

    content: Untrusted[Any]
    published: datetime
    subject: str | None
    """The data subject. Erasing the subject erases the runs that read this document."""

    def __init__(self, content: Any, source: str, published: Timestamp, subject: str | None = None) -> None:
        value = content.unwrap_untrusted() if isinstance(content, Untrusted) else content
        object.__setattr__(self, "content", Untrusted(value, source))
        object.__setattr__(
            self, "published", parse_timestamp(published, f"`published` of the document from {source!r}")
        )
        object.__setattr__(self, "subject", validate_subject(subject))

    @property
    def source(self) -> str:
        return self.content.source

    def to_json(self) -> dict[str, Any]:
        """Serialize the document, with `content` unwrapped."""
        metadata = {"source": self.source, "published": self.published.isoformat(), "subject": self.subject}
        return {"content": self.content.unwrap_untrusted(), **metadata}


class Context:
    """The documents published at or before `as_of`, in insertion order."""

    def __init__(self, documents: Iterable[Document] = (), *, as_of: Timestamp) -> None:
        self.as_of = parse_timestamp(as_of, "as_of")
        self._documents: list[Document] = []
        for document in documents:
            self.add_document(document)

    def add_document(self, document: Document) -> bool:
        """Add `document` unless it was published after `as_of`. Return whether it was added."""
        if not isinstance(document, Document):
            raise ConfigError(
                f"`document` must be a Document(content, source, published), not {type(document).__name__}"
            )
        if is_admitted := document.published <= self.as_of:
            self._documents.append(document)
        return is_admitted

    def select_documents(self, budget: int, count_tokens: TokenCounter = estimate_tokens) -> list[Document]:
        """Return the first documents that fit in `budget` tokens. The last one may be truncated."""
        selected = []
        for document in self._documents:
            content = truncate_to_budget(document.content, budget - 1, count_tokens)
            if content is None:
                break
            selected.append(Document(content, document.source, document.published, document.subject))
            budget -= count_tokens(content.fenced()) + 1
        return selected

    def render(self, budget: int, count: TokenCounter = estimate_tokens) -> str:
        return "\n".join(document.content.fenced() for document in self.select_documents(budget, count))


def truncate_to_budget(
    item: Untrusted[Any], budget: int, count_tokens: TokenCounter
) -> Untrusted[Any] | None:
    """Truncate `item` so that its fenced form fits in `budget` tokens. Return None if no prefix fits.

    The fence is added after truncation, so it is always complete.
    """
    value = item.unwrap_untrusted()
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    max_length = max(budget, 0) * _MAX_CHARACTERS_PER_TOKEN
    if len(text) <= max_length and count_tokens(item.fenced()) <= budget:
        return item
    best, fitting_length, excessive_length = None, 0, min(len(text), max_length)
    while excessive_length - fitting_length > 1:
        length = (fitting_length + excessive_length) // 2
        candidate = Untrusted(text[:length] + _TRUNCATION_MARKER, item.source)
        if count_tokens(candidate.fenced()) <= budget:
            best, fitting_length = candidate, length
        else:
            excessive_length = length
    return best
