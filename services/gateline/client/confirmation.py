"""What a harness shows the person who must confirm a parked call."""

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

import orjson

from gateline.core import payloads, times
from gateline.core.arguments import apply_substitutions
from gateline.core.codes import Code
from gateline.core.errors import GatelineError
from gateline.core.results import ConfirmationRecord


class ConfirmationError(GatelineError):
    """The answer was refused and had no effect. `code` is the reason."""

    def __init__(self, code: Code) -> None:
        super().__init__(f"{code}: {code.message}")
        self.code = code


@dataclass(frozen=True)
class ConfirmationRequest:
    """`digest` is computed from the same bytes that `tool`, `arguments` and `resource` are parsed from."""

    digest: str
    on_behalf_of: str
    tool: str
    arguments: dict[str, Any]
    """As the tool will receive them, with defaults. Untrusted model output: escape it to display it."""
    resource: Any
    """What the tool's resource loader returned, or None."""
    reasons: list[str]
    approvers: int
    """How many approvers must approve the call after it is confirmed."""
    expires: datetime

    @classmethod
    def from_record(cls, record: ConfirmationRecord) -> Self:
        content = orjson.loads(record["request"])
        substitutions: list[Any] = record["substitutions"]
        return cls(
            digest=payloads.compute_digest(record["request"].encode()),
            on_behalf_of=record["on_behalf_of"],
            tool=content["tool"],
            arguments=apply_substitutions(content["arguments"], substitutions),
            resource=content.get("resource"),
            reasons=record["reasons"],
            approvers=record["approvers"],
            expires=times.to_datetime(record["expires"]),
        )

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"expires": self.expires.isoformat(), "prompt": self.format_prompt()}

    def format_prompt(self) -> str:
        """Return plain text for the person. Values are JSON, so that none can imitate another line."""
        lines = [
            f"Confirm {self.tool} for {self.on_behalf_of}?",
            f"arguments: {_format_json(self.arguments)}",
        ]
        if self.resource is not None:
            lines.append(f"resource: {_format_json(self.resource)}")
        lines += [f"reason: {_format_json(reason)}" for reason in self.reasons]
        if self.approvers:
            noun = "approver" if self.approvers == 1 else "approvers"
            lines.append(f"If you confirm, {self.approvers} {noun} must still approve it.")
        return "\n".join(lines)


def _format_json(value: Any) -> str:
    """Escapes characters that are invisible or reorder text."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in text)
