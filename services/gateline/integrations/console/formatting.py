"""Formats call content as text, since a browser would round large numbers and hide invisible characters."""

import json
from collections.abc import Mapping
from typing import Any

from gateline.client.requests import ApprovalRequest
from gateline.core.previews import build_preview
from gateline.core.untrusted import escape_nonprintable


def escape_multiline_text(text: str) -> str:
    return "\n".join(map(escape_nonprintable, text.split("\n")))


def format_json_value(value: Any) -> str:
    """Formats `value` as JSON, so that `"50"` and `50` differ. Backslashes are not escaped a second time."""
    return "\\".join(map(escape_multiline_text, json.dumps(value, ensure_ascii=False, indent=2).split("\\")))


def format_fields(values: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [(escape_nonprintable(name), format_json_value(value)) for name, value in values.items()]


def format_request_summary(request: ApprovalRequest) -> dict[str, Any]:
    names = ("id", "kind", "tool", "agent", "on_behalf_of", "opened", "expires", "needed", "signed", "role")
    return {name: getattr(request, name) for name in names} | {
        "preview": build_preview(request.get_converted_arguments()),
        "cost": {
            meter: str(usage["cost"])
            for usage_by_meter in request.usage.values()
            for meter, usage in usage_by_meter.items()
            if meter != "calls" and usage["cost"]
        },
    }


def format_request_details(request: ApprovalRequest) -> dict[str, Any]:
    """Returns every field that the request's digest covers, without truncation."""
    rationale, key = request.rationale, request.idempotency_key
    return format_request_summary(request) | {
        "call": request.call,
        "digest": request.digest,
        "delegators": request.delegators,
        "reconciliation": format_fields(request.reconciliation or {}),
        "confirmed": request.confirmed,
        "side_effect": request.action.get("side_effect"),
        "policy": request.policy,
        "session": request.session and escape_nonprintable(request.session),
        "session_labels": request.session_labels,
        "reasons": [escape_multiline_text(reason) for reason in request.reasons],
        "arguments": format_fields(request.get_converted_arguments()),
        "original_arguments": format_fields(request.get_original_arguments()),
        "defaults": format_fields(request.defaults),
        "resource": format_fields(request.resource or {}),
        "context": format_fields(request.context),
        "rationale": rationale and escape_multiline_text(rationale.unwrap_untrusted()),
        "key": key and escape_nonprintable(key),
    }


def format_call_history(history: dict[str, Any]) -> dict[str, Any]:
    """Formats the result of `Auditor.show`. An unavailable payload stays a status string, like "erased"."""
    events = []
    for event in history["events"]:
        record = {name: value for name, value in event.items() if name != "content"}
        content = {name: _format_payload(payload) for name, payload in event["content"].items()}
        note_payload = event["content"].get("note")
        note = (
            escape_multiline_text(str(note_payload.get("note"))) if isinstance(note_payload, dict) else None
        )
        events.append(record | {"content": content, "note": note, "record": format_json_value(record)})
    return history | {"events": events}


def _format_payload(payload: dict[str, Any] | str) -> list[tuple[str, str]] | str:
    if isinstance(payload, str):
        return payload
    # Omit `facts`, the policy engine's other inputs. `gateline audit show` prints them.
    populated_fields = {
        name: value for name, value in payload.items() if value not in (None, []) or name == "output"
    }
    return format_fields({name: value for name, value in populated_fields.items() if name != "facts"})
