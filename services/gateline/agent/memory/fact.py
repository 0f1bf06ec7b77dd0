"""One version of one fact."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from gateline.agent.context import Document
from gateline.core.untrusted import Untrusted


@dataclass(frozen=True)
class Fact:
    key: str = field(repr=False)
    """Identifies the fact within its subject. A later version with the same key corrects it."""
    text: Untrusted[str]
    known_at: datetime
    """The broker's append time, which a writer cannot set."""
    valid_from: datetime
    valid_to: datetime | None
    subject: str | None = field(repr=False)
    author: str | None
    """The agent that wrote it through the gates, or None if the harness did."""

    def document(self) -> Document:
        """Convert the fact to a `Document` for a `Context` or a run."""
        return Document(self.text, "memory", self.known_at, self.subject)

    def to_json(self) -> dict[str, Any]:
        """Serialize the fact. `text` is unwrapped, so fence it before showing it to a model."""
        timestamps = {name: getattr(self, name) for name in ("known_at", "valid_from", "valid_to")}
        return {
            "key": self.key,
            "text": self.text.unwrap_untrusted(),
            "author": self.author,
            **{name: timestamp and timestamp.isoformat() for name, timestamp in timestamps.items()},
        }
