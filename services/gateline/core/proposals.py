"""Parses proposals. This is the only place where the model's bytes are deserialized."""

import json
from typing import Annotated, Any, Literal, TypedDict

import orjson
from msgspec import Meta

from gateline.core import limits, payloads, times
from gateline.core.codes import Code, Refusal
from gateline.core.contracts import find_violation
from gateline.core.field_types import FormatVersion, Id, KeyedDigest, Sha256, TimeText
from gateline.core.strict_json import find_inexact_value

# Mapping every digit to 0 and searching for a run of zeros is much faster than a regular expression.
_DIGITS_TO_ZERO, _LONG_NUMBER = bytes.maketrans(b"123456789", b"0" * 9), b"0" * 19
_ENVELOPE_DEPTH = 1


class CallContext(TypedDict, total=False):
    """For the policy, from the harness alone. It may have any other members."""

    mode: Annotated[str, Meta(max_length=64)]
    """`paper`, if left out."""
    as_of: TimeText
    """RFC 3339. The broker's time, if left out."""


class ProposalBody(TypedDict, total=False):
    kind: Literal["call", "tools", "withdraw", "confirm", "acknowledge"]
    """`call`, if left out."""
    grant: Annotated[str, Meta(max_length=limits.MAX_GRANT_LENGTH)]
    """The token, or `sha256:` and its digest if the gates have accepted it and it has 2,048 characters."""
    tool: Annotated[str, Meta(max_length=1024)]
    arguments: dict[str, Any]
    context: Annotated[CallContext, Meta(extra_json_schema={"additionalProperties": True})]
    idempotency_key: Annotated[str, Meta(min_length=1, max_length=1024)] | None
    rationale: str | None
    deadline: TimeText
    """RFC 3339. Five minutes after the id's time, if left out."""
    traceparent: Annotated[str, Meta(pattern="^[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}$")]
    call: Id
    """The parked call to withdraw or confirm."""
    digest: Sha256
    """The digest of the request that the person was shown."""
    accept: bool
    """The person's answer."""
    retry_of: Annotated[list[Id], Meta(max_length=1000)]
    """The ids of earlier attempts. They make this call a retry although its context differs."""
    deduplicate: bool | Annotated[str, Meta(max_length=1024)]
    """Identical calls are one call until the result is acknowledged. A string limits that to calls with the
    same string."""
    revoke: bool
    """Takes an acknowledgment back: the result was not received after all."""
    acknowledgment: KeyedDigest
    """From the result that was delivered."""


class _ProposalHeader(TypedDict):
    v: FormatVersion
    id: Id
    """A fresh UUIDv7. Also use it as the record's key."""


class Proposal(_ProposalHeader, ProposalBody):
    """A record on `proposals`."""


REQUIRED_FIELDS_BY_KIND = {
    "call": ["grant", "tool", "arguments"],
    "tools": ["grant"],
    "withdraw": ["call"],
    "confirm": ["grant", "call", "digest", "accept"],
    "acknowledge": ["acknowledgment"],
}
"""The first kind is the default."""


def parse_proposal(value: bytes) -> Proposal:
    if len(value) > limits.MAX_PROPOSAL_BYTES:
        raise Refusal(
            Code.TOO_LARGE,
            f"the proposal is {len(value):,} bytes; the limit is {limits.MAX_PROPOSAL_BYTES:,}",
        )
    try:
        proposal = orjson.loads(value)
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg or "infinity" in error.msg:
            detail = find_inexact_value(value) or "a number is too large; the limit is 64 bits"
            raise Refusal(Code.TOO_LARGE, detail.removeprefix(f"{Code.TOO_LARGE}: ")) from None
        raise Refusal(Code.PROPOSAL_INVALID, f"not JSON: {error.msg}") from None
    if value.count(b"[") + value.count(b"{") > limits.MAX_DEPTH:
        _check_depth(proposal)
    if orjson.dumps(proposal) != value:  # An identical round trip proves that no value changed.
        _check_exact(value)
    if problem := find_violation("proposal", proposal):
        raise Refusal(Code.PROPOSAL_INVALID, problem)
    parsed: Proposal = proposal
    return parsed


def parse_timestamp(text: str, field_name: str) -> int:
    try:
        return times.from_text(text)
    except ValueError:
        raise Refusal(
            Code.PROPOSAL_INVALID, f"{field_name} must be an RFC 3339 time with an offset"
        ) from None


def serialize_request(proposal: Proposal, context: CallContext, session_name: str | None = None) -> str:
    """Serialize the request payload that the policy, the approver, the tool and the auditor all read."""
    arguments = orjson.dumps(proposal["arguments"])
    if len(arguments) > limits.MAX_ARGUMENTS_BYTES:
        raise Refusal(
            Code.TOO_LARGE,
            f"`arguments` is {len(arguments):,} bytes; the limit is {limits.MAX_ARGUMENTS_BYTES:,}",
        )
    request = {
        "tool": proposal["tool"],
        "arguments": orjson.Fragment(arguments),
        "context": context,
        "untrusted_rationale": proposal.get("rationale"),
        "idempotency_key": proposal.get("idempotency_key"),
    }
    if session_name:
        request["session"] = session_name
    payload = payloads.serialize_with_salt(request)
    if (size := len(payload) - len(arguments)) > limits.MAX_CONTEXT_BYTES:
        raise Refusal(
            Code.TOO_LARGE,
            f"`context` and `rationale` total {size:,} bytes; the limit is {limits.MAX_CONTEXT_BYTES:,}",
        )
    return payload.decode()


def _check_exact(value: bytes) -> None:
    if cause := find_inexact_value(value):
        raise Refusal(Code.PROPOSAL_INVALID, cause)
    if _LONG_NUMBER in value.translate(_DIGITS_TO_ZERO):
        # orjson would turn an integer over 64 bits into a float, without an error.
        json.loads(value, parse_int=_check_integer)


def _check_depth(value: Any) -> None:
    level, depth = [value], -_ENVELOPE_DEPTH
    while level:
        depth += 1
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent if type(parent) is list else ())
            if type(child) is dict or type(child) is list
        ]
    if depth > limits.MAX_DEPTH:
        raise Refusal(
            Code.TOO_LARGE, f"a value is nested {depth:,} levels deep; the limit is {limits.MAX_DEPTH}"
        )


def _check_integer(digits: str) -> int:
    if len(digits) > 20 or not -(2**63) <= int(digits) < 2**64:
        raise Refusal(
            Code.TOO_LARGE, f"an integer has {len(digits.lstrip('-')):,} digits; the limit is 64 bits"
        )
    return 0
