"""Verdicts: an approver's signed decision on one request, bound to the digest of its content."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Annotated, Final, Literal, NotRequired, TypedDict

from msgspec import Meta

from gateline.core import tokens
from gateline.core.codes import Receipt
from gateline.core.contracts import find_violation
from gateline.core.control import ApproverEntry
from gateline.core.field_types import FormatVersion, Id, IdentityName, Sha256, TimeText
from gateline.core.people import may_be_same_person

AUDIENCE: Final = "gateline.verdict"
MAX_NOTE_LENGTH = 2000
MAX_ASSERTED_ROLES = 32

type Decision = Literal["approve", "reject", "done", "not_done"]


class VerdictRecord(TypedDict):
    """A record on `verdicts`."""

    v: FormatVersion
    token: Annotated[str, Meta(max_length=4096)]
    """PASETO v4.public: see verdict-claims.json."""
    note: NotRequired[str | None]
    """JSON text: see note.json."""


class VerdictTokenClaims(TypedDict):
    """The claims of a verdict, signed with the approver's own key or with a server's sign-in key."""

    aud: Literal["gateline.verdict"]
    jti: NotRequired[Annotated[str, Meta(max_length=64)]]
    iat: NotRequired[TimeText]
    request: Id
    """The request's id."""
    digest: Sha256
    """SHA-256 of the request's text."""
    decision: Decision
    note: NotRequired[Sha256 | None]
    """SHA-256 of the note's text."""
    person: NotRequired[IdentityName]
    """The signed-in approver. Present exactly if the key is a server's sign-in key."""
    roles: NotRequired[Annotated[list[str], Meta(max_length=MAX_ASSERTED_ROLES)]]
    """With `person`: the roles that their groups give."""


class Note(TypedDict):
    """An approver's note."""

    salt: Annotated[str, Meta(min_length=16, max_length=64)]
    note: Annotated[str, Meta(max_length=MAX_NOTE_LENGTH)]


class ReceiptRecord(TypedDict):
    """A record on `receipts`. Its key is the SHA-256 of the verdict's record."""

    v: FormatVersion
    receipt: Receipt
    message: str


class VerdictClaims(TypedDict):
    tenant: str
    request: str
    digest: str
    decision: str
    """`approve` or `reject` for a parked call; `done` or `not_done` for an unknown outcome."""
    note: str | None
    """The digest of the salted payload that holds the approver's note."""
    approver: str
    signer: str
    token: str
    roles: NotRequired[list[str]]
    """Present exactly if a server signed for a signed-in approver. They hold these roles and no others."""


def read_verdict(token: str, approvers: Mapping[str, ApproverEntry]) -> VerdictClaims:
    """Raises `TokenError` unless one of `approvers` signed `token`. `tenant` is that approver's tenant."""
    signer = tokens.read_signer_id(token)
    approver = approvers.get(signer)
    if approver is None:
        raise tokens.TokenError("the verdict is not signed by a known approver")
    claims: VerdictTokenClaims = tokens.verify_token(token, approver["public"])
    if find_violation("verdict-claims", claims):
        raise tokens.TokenError("the verdict's claims are malformed")
    if ("person" in claims) != ("sign_in" in approver):
        raise tokens.TokenError("a verdict names a person exactly if a sign-in key has signed it")
    verdict = VerdictClaims(
        tenant=approver["tenant"],
        request=claims["request"],
        digest=claims["digest"],
        decision=claims["decision"],
        note=claims.get("note"),
        approver=claims.get("person", approver["name"]),
        signer=signer,
        token=token,
    )
    if "person" in claims:
        verdict["roles"] = claims.get("roles", [])
    return verdict


def is_requester(approver: str, agent: str, on_behalf_of: str | None, delegators: Iterable[str] = ()) -> bool:
    """The comparison ignores case, so that `Alice` cannot approve a call made for `alice`."""
    return any(may_be_same_person(approver, name) for name in (agent, on_behalf_of, *delegators) if name)


def compute_receipt_key(record_value: bytes) -> str:
    """The key under which the sender of a verdict finds its receipt on `receipts`."""
    return hashlib.sha256(record_value).hexdigest()
