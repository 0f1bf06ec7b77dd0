"""Grants: signed tokens that give one tenant's agent a set of capabilities and a budget until an expiry."""

import hashlib
from collections.abc import Mapping
from typing import Annotated, Any, Final, Literal, NotRequired, TypedDict

from msgspec import Meta

from gateline.core import times, tokens
from gateline.core.caps import AccountField
from gateline.core.catalog import SideEffect
from gateline.core.codes import Code, Refusal
from gateline.core.contracts import find_violation
from gateline.core.control import Control, KeyEntry
from gateline.core.field_types import (
    DecimalText,
    Id,
    IdentityName,
    KeyedDigest,
    NonNegativeInt,
    Tenant,
    TimeText,
)
from gateline.core.names import get_name_pattern
from gateline.core.sessions import MAX_SESSION_NAME_LENGTH

AUDIENCE: Final = "gateline.grant"
REFERENCE_PREFIX = "sha256:"
MIN_REFERENCED_LENGTH = 2048
"""Once the gates have accepted a token of this many characters, a proposal may carry its reference."""
MAX_DELEGATION_DEPTH = 8

type _Capability = Annotated[str, Meta(pattern=get_name_pattern("capability"))]
type _MeterName = Annotated[str, Meta(pattern=get_name_pattern("meter"))]


class AncestorGrant(TypedDict):
    """What the gates need to know of a grant from which another was delegated. It is no token."""

    id: str
    signer: str
    agent: str
    budget: dict[str, str]
    final_expiry: int
    """Its expiry plus its `approval_ttl`, in milliseconds since the epoch."""
    epoch: int


class GrantTokenClaims(TypedDict):
    """The claims of a grant, a PASETO v4.public token whose footer is `{"kid": PASERK id}`."""

    aud: Literal["gateline.grant"]
    jti: Id
    iat: TimeText
    exp: TimeText
    tenant: Tenant
    sub: IdentityName
    """The agent."""
    on_behalf_of: NotRequired[IdentityName | None]
    session: NotRequired[Annotated[str, Meta(min_length=1, max_length=MAX_SESSION_NAME_LENGTH)]]
    """The session's name."""
    session_id: NotRequired[KeyedDigest]
    """Present with `session`."""
    capabilities: Annotated[list[_Capability], Meta(max_length=4096)]
    ceiling: SideEffect
    budget: Annotated[dict[_MeterName, Annotated[DecimalText, Meta(max_length=100)]], Meta(max_length=64)]
    epoch: NonNegativeInt
    """The deployment's generation times 2^20, plus the end offsets of `control` and `revocations`."""
    approval_ttl: NotRequired[NonNegativeInt]
    """Milliseconds for which its parked calls outlive its expiry or closing. 0 if absent."""
    profile: NotRequired[str]
    """Set if an issuer made the grant. Issuers with this profile may delegate and end it."""
    ancestors: NotRequired[
        Annotated[list[AncestorGrant], Meta(min_length=1, max_length=MAX_DELEGATION_DEPTH)]
    ]
    """The grants that it was delegated through, the root first."""
    signed_in: NotRequired[Literal[True]]
    """Set if a sign-in created the grant, so the identity provider vouches for `on_behalf_of`."""
    period: NotRequired[tuple[NonNegativeInt, NonNegativeInt]]
    """With `signed_in`: the start and end of the period in which the person's grants share `budget`."""


class GrantClaims(TypedDict):
    """The verified claims of a grant token, as passed between gates."""

    id: str
    signer: str
    tenant: str
    agent: str
    on_behalf_of: str | None
    pseudonym: NotRequired[str]
    """Of `on_behalf_of`. Present only for an executor, which cannot compute it."""
    capabilities: list[str]
    ceiling: str
    budget: dict[str, str]
    expires: int
    epoch: int
    """The control topic's epoch at issue. It orders the grant against revocations without a clock."""
    approval_ttl: NotRequired[int]
    extended: NotRequired[bool]
    """These are the claims of a call that has been parked: `expires` includes `approval_ttl`."""
    session: NotRequired[str]
    """The id of a named session."""
    session_name: NotRequired[str]
    """User content, so the grant gate moves it to the call's request, which can be erased."""
    profile: NotRequired[str]
    ancestors: NotRequired[list[AncestorGrant]]
    signed_in: NotRequired[bool]
    period: NotRequired[tuple[int, int]]


def get_session_id(grant: GrantClaims) -> str:
    """A grant that names no session is its own session, which its delegates share."""
    return grant.get("session") or _get_root(grant)["id"]


def list_delegators(grant: GrantClaims) -> list[str]:
    """Return the agents that `grant` was delegated through, the root first."""
    return [ancestor["agent"] for ancestor in grant.get("ancestors", ())]


def get_pseudonym(grant: GrantClaims, control: Control) -> str | None:
    return grant.get("pseudonym") or control.get_pseudonym(grant["tenant"], grant["on_behalf_of"])


def is_person_revoked(tenant: str, pseudonym: str | None, epoch: int, control: Control) -> bool:
    """Whether a grant that has `epoch`, on behalf of the person with `pseudonym`, is revoked."""
    return pseudonym is not None and epoch <= control.revoked_people.get(f"{tenant}/{pseudonym}", -1)


def get_account(grant: GrantClaims, by: AccountField | None, control: Control) -> str:
    """The grant's account in a cap or rate limit that is split `by` that field."""
    if by == "session":
        return get_session_id(grant)
    if by == "on_behalf_of":
        return get_pseudonym(grant, control) or ""
    return grant[by] if by else ""


def compute_grant_reference(token: str) -> str:
    return REFERENCE_PREFIX + hashlib.sha256(token.encode()).hexdigest()


def read_grant(token: str, public_keys: Mapping[str, KeyEntry]) -> GrantClaims:
    """Verify the signature and the claims' schema. `check_grant_active` checks expiry and revocation."""
    try:
        signer = tokens.read_signer_id(token)
        claims: GrantTokenClaims = tokens.verify_token(token, public_keys[signer]["public"])
        if find_violation("grant", claims):
            raise Refusal(Code.GRANT_INVALID)
        expires = times.from_text(claims["exp"])
        session = (claims["session_id"], claims["session"]) if "session" in claims else None
    except tokens.TokenError, KeyError, ValueError:
        raise Refusal(Code.GRANT_INVALID) from None
    grant = GrantClaims(
        id=claims["jti"],
        signer=signer,
        tenant=claims["tenant"],
        agent=claims["sub"],
        on_behalf_of=claims.get("on_behalf_of"),
        capabilities=claims["capabilities"],
        ceiling=claims["ceiling"],
        budget=claims["budget"],
        expires=expires,
        epoch=claims["epoch"],
    )
    if session:
        grant["session"], grant["session_name"] = session
    if approval_ttl := claims.get("approval_ttl"):
        grant["approval_ttl"] = approval_ttl
    if "profile" in claims:
        grant["profile"] = claims["profile"]
    if "ancestors" in claims:
        grant["ancestors"] = claims["ancestors"]
    if "signed_in" in claims and "period" in claims:
        grant["signed_in"], grant["period"] = True, claims["period"]
    return grant


def get_period_account(grant: Mapping[str, Any]) -> tuple[str, int]:
    """Return the budget account that a person's grants of one profile and period share, and its expiry.

    `grant` is the claims or the `grant_issued` record of a grant that has a `period`, with the pseudonym.
    """
    start, end = grant["period"]
    expiry = end + (end - start) + grant.get("approval_ttl", 0)  # That of the period's last grant.
    return f"{grant['on_behalf_of']}/{grant['profile']}/{start}-{expiry}", expiry


def get_final_expiry(grant: GrantClaims) -> int:
    """The time at which the last parked call of `grant` expires, unless the grant is closed earlier."""
    return grant["expires"] + (0 if "extended" in grant else grant.get("approval_ttl", 0))


def extend_grant(grant: GrantClaims) -> GrantClaims:
    """Return the claims that apply to a call of `grant` once it has been parked."""
    return (
        {**grant, "expires": get_final_expiry(grant), "extended": True} if "approval_ttl" in grant else grant
    )


def get_expiry(grant: GrantClaims, control: Control) -> int:
    """Return `expires`, or an earlier time if the grant or an ancestor has been closed."""
    closed_at = control.closed_grants.get(f"{grant['tenant']}/{grant['id']}")
    for ancestor in grant.get("ancestors", ()):
        if (time := control.closed_grants.get(f"{grant['tenant']}/{ancestor['id']}")) is not None:
            closed_at = time if closed_at is None else min(closed_at, time)
    if closed_at is None:
        return grant["expires"]
    # 0 and not `closed_at`, so that closing takes effect even if the operator's clock is ahead.
    return min(grant["expires"], closed_at + grant["approval_ttl"]) if "extended" in grant else 0


def check_grant_active(grant: GrantClaims, control: Control, now: int) -> None:
    if now >= (get_expiry(grant, control) if control.closed_grants else grant["expires"]):
        raise Refusal(Code.GRANT_EXPIRED)
    tenant = grant["tenant"]
    if (
        _is_revoked(grant, tenant, control)
        or tenant in control.deleted_tenants
        or ("ancestors" in grant and any(_is_revoked(link, tenant, control) for link in grant["ancestors"]))
        or (
            control.revoked_people
            and is_person_revoked(tenant, get_pseudonym(grant, control), _get_root(grant)["epoch"], control)
        )
    ):
        raise Refusal(Code.GRANT_REVOKED)


def check_grant_generation(grant: GrantClaims, control: Control) -> None:
    """A recovery ends every earlier grant, whose revocation may be lost. Its parked calls stay open."""
    if grant["epoch"] < control.compute_epoch(0):
        raise Refusal(Code.GRANT_REVOKED, "the deployment has been restored since the grant was issued")


def _is_revoked(grant: GrantClaims | AncestorGrant, tenant: str, control: Control) -> bool:
    return (
        grant["signer"] not in control.grant_keys
        or f"{tenant}/{grant['id']}" in control.revoked_grants
        or grant["epoch"] <= control.revoked_agents.get(f"{tenant}/{grant['agent']}", -1)
    )


def _get_root(grant: GrantClaims) -> GrantClaims | AncestorGrant:
    return grant["ancestors"][0] if "ancestors" in grant else grant
