"""The request events on the `approvals.<tenant>` topic."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self

import orjson

from gateline.core import payloads, times
from gateline.core.arguments import apply_substitutions
from gateline.core.policy import list_substitutions
from gateline.core.search_text import build_search_text, list_values
from gateline.core.untrusted import Untrusted


@dataclass(frozen=True)
class ApprovalRequest:
    """An open request. `digest` is computed from the same bytes that the call's fields are parsed from."""

    id: str
    kind: str
    """`approval` for a parked call, `outcome` for a call whose outcome is unknown."""
    tenant: str
    call: str
    agent: str
    on_behalf_of: str | None
    tool: str
    arguments: dict[str, Any]
    """Untrusted model output. Escape it before displaying it."""
    defaults: dict[str, Any]
    """The default values of omitted arguments, by path: `{"options.force": True}`."""
    effective_arguments: dict[str, Any]
    """The arguments that the policy and the tool receive: defaults applied, decimal strings as numbers."""
    context: dict[str, Any]
    idempotency_key: str | None
    rationale: Untrusted[str] | None
    action: dict[str, Any]
    reasons: list[str]
    policy: str | None
    usage: dict[str, Any]
    needed: int
    signed: list[str]
    opened: datetime
    expires: datetime | None
    digest: str
    reconciliation: dict[str, Any] | None = field(default=None, kw_only=True)
    """For an outcome whose tool has a reconciler: its latest `answer`, with `detail` and `attempts`."""
    role: str | None = None
    """If it is set, only approvers who hold this role may decide the request."""
    confirmed: bool = False
    """True if the person in `on_behalf_of` has confirmed the call."""
    delegators: list[str] = field(default_factory=list)
    """The agents that the grant was delegated through, the root first. They may not decide the request."""
    session: str | None = None
    """The name of the grant's session, if it has one."""
    session_labels: list[str] = field(default_factory=list)
    """The session's labels as the policy read them."""
    resource: dict[str, Any] | None = None
    """What the tool's loader returned, if it has one. It may quote untrusted text."""

    @classmethod
    def from_event(cls, event: dict[str, Any]) -> Self:
        content = orjson.loads(event["request"])
        rationale = content["untrusted_rationale"]
        return cls(
            **{name: event[name] for name in ("id", "kind", "tenant", "call", "agent", "on_behalf_of")},
            **{name: content[name] for name in ("tool", "arguments", "context", "idempotency_key")},
            **{name: event.get(name, {}) for name in ("defaults", "action", "usage")},
            effective_arguments=apply_substitutions(content["arguments"], list_substitutions(event)),
            rationale=None if rationale is None else Untrusted(rationale, "model"),
            reasons=event["reasons"],
            policy=event.get("policy"),
            reconciliation=event.get("reconciliation"),
            delegators=event.get("delegators", []),
            session=content.get("session"),
            resource=content.get("resource"),
            session_labels=event.get("session_labels", []),
            role=event.get("role"),
            confirmed=event.get("confirmed", False),
            needed=event["needed"],
            signed=event["signed"],
            opened=times.to_datetime(event["opened"]),
            expires=event["expires"] and times.to_datetime(event["expires"]),
            digest=payloads.compute_digest(event["request"].encode()),
        )

    def get_converted_arguments(self) -> dict[str, Any]:
        """Return the effective value of each argument that was sent. `defaults` has the omitted ones."""
        return {name: self.effective_arguments[name] for name in self.arguments}

    def get_original_arguments(self) -> dict[str, Any]:
        """Return, as sent, each argument whose effective value differs."""
        return {
            name: value for name, value in self.arguments.items() if value != self.effective_arguments[name]
        }

    def build_search_text(self) -> str:
        """Return what a text search matches: every value that an approver is shown, except the digest."""
        return build_search_text(list_values(self.to_json(), ("digest", "tenant", "opened", "expires")))

    def to_json(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "rationale"}
        return fields | {
            "untrusted_rationale": self.rationale and self.rationale.unwrap_untrusted(),
            "opened": self.opened.isoformat(),
            "expires": self.expires and self.expires.isoformat(),
        }


@dataclass(frozen=True)
class ClosedRequest:
    id: str
    kind: str
    call: str
    how: str
    """`approved`, `rejected`, `expired`, `withdrawn`, `declined`, `revoked`, `tool_changed`,
    `tool_disabled` or `role_unavailable`.

    For an outcome, `done` or `not_done`.
    """
    by: str | None

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))


def parse_request_event(event: dict[str, Any]) -> ApprovalRequest | ClosedRequest:
    if event["state"] == "open":
        return ApprovalRequest.from_event(event)
    return ClosedRequest(**{name: event[name] for name in ("id", "kind", "call", "how", "by")})
