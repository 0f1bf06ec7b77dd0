"""Grants that may only narrow an issuer's profile, or the grant that they are delegated from."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

from gateline.core import times
from gateline.core.catalog import SIDE_EFFECT_RANK, SideEffect
from gateline.core.control import ProfileEntry
from gateline.core.durations import parse_duration
from gateline.core.errors import ConfigError, GrantScopeError
from gateline.core.grant_issuance import DEFAULT_TTL, Amount, Duration, build_grant_claims
from gateline.core.grants import (
    MAX_DELEGATION_DEPTH,
    AncestorGrant,
    GrantClaims,
    GrantTokenClaims,
    get_final_expiry,
)
from gateline.core.meters import parse_amount

type _Seconds = Annotated[float, Meta(ge=0, description="Seconds.")]


class GrantTerms(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """What is asked for a new grant. Whatever is left out is that of the profile or parent grant."""

    agent: str
    capabilities: list[str] | None = None
    ceiling: str | None = None
    budget: dict[str, str] = {}
    ttl: _Seconds | None = None
    approval_ttl: _Seconds | None = None

    @classmethod
    def from_arguments(
        cls,
        agent: str,
        capabilities: Iterable[str] | None,
        ceiling: str | None,
        budget: Mapping[str, Amount] | None,
        ttl: Duration | None,
        approval_ttl: Duration | None,
    ) -> Self:
        if capabilities is not None:
            capabilities = [capabilities] if isinstance(capabilities, str) else list(capabilities)
        return cls(
            agent,
            capabilities,
            ceiling,
            {meter: str(amount) for meter, amount in (budget or {}).items()},
            None if ttl is None else parse_duration(ttl),
            None if approval_ttl is None else parse_duration(approval_ttl) if approval_ttl else 0,
        )


def narrow_profile(
    tenant: str,
    terms: GrantTerms,
    on_behalf_of: str | None,
    profile: ProfileEntry,
    description: str,
    *,
    now: int,
    epoch: int,
) -> GrantTokenClaims:
    """Raises `GrantScopeError`, with the profile's `description`, if `terms` ask for more than it has."""
    claims = build_grant_claims(
        tenant,
        terms.agent,
        on_behalf_of,
        profile["capabilities"] if terms.capabilities is None else terms.capabilities,
        terms.ceiling,
        terms.budget,
        terms.ttl,
        {**profile, "capabilities": ()},
        now=now,
        epoch=epoch,
        approval_ttl=terms.approval_ttl,
    )
    limits = {
        **profile,
        "ceiling": profile["ceiling"] or SideEffect.READ,
        "expires": now + round((profile["ttl"] or DEFAULT_TTL) * 1000),
        "approval_ttl": round(profile.get("approval_ttl", 0) * 1000),
    }
    if excess := find_excess({**claims, "expires": times.from_text(claims["exp"])}, limits):
        raise GrantScopeError(f"{description} does not allow {excess}")
    return claims


def delegate_claims(parent: GrantClaims, terms: GrantTerms, *, now: int, epoch: int) -> GrantTokenClaims:
    """Return the claims of a child of `parent`, which must be active. A longer `ttl` ends with the parent."""
    if "signed_in" in parent:
        raise GrantScopeError("a grant that a sign-in created cannot be delegated")
    if len(ancestors := parent.get("ancestors", [])) >= MAX_DELEGATION_DEPTH:
        raise ConfigError(f"the grant has been delegated {MAX_DELEGATION_DEPTH} times, which is the limit")
    remaining_seconds = (parent["expires"] - now) / 1000
    profile = ProfileEntry(
        capabilities=parent["capabilities"],
        ceiling=SideEffect(parent["ceiling"]),
        budget=parent["budget"],
        ttl=remaining_seconds,
        approval_ttl=parent.get("approval_ttl", 0) / 1000,
    )
    terms = replace(terms, ttl=terms.ttl and min(terms.ttl, remaining_seconds))
    claims = narrow_profile(
        parent["tenant"], terms, parent["on_behalf_of"], profile, "the parent grant", now=now, epoch=epoch
    )
    claims["ancestors"] = [
        *ancestors,
        AncestorGrant(
            id=parent["id"],
            signer=parent["signer"],
            agent=parent["agent"],
            budget=parent["budget"],
            final_expiry=get_final_expiry(parent),
            epoch=parent["epoch"],
        ),
    ]
    if "session" in parent:
        claims["session"], claims["session_id"] = parent["session_name"], parent["session"]
    return claims


def find_excess(grant: Mapping[str, Any], limits: Mapping[str, Any]) -> str | None:
    """Name one thing that `grant` has beyond `limits`. Both have the fields of a `grant_issued` record."""
    if extra_capabilities := set(grant["capabilities"]).difference(limits["capabilities"]):
        return f"the capability {min(extra_capabilities)!r}"
    if SIDE_EFFECT_RANK[grant["ceiling"]] > SIDE_EFFECT_RANK[limits["ceiling"]]:
        return f"the ceiling {grant['ceiling']}: its own is {limits['ceiling']}"
    for meter, amount in grant["budget"].items():
        limit = limits["budget"].get(meter)
        if limit is None and meter != "calls":
            return f"a budget for {meter}: it has none"
        if limit is not None and parse_amount(amount) > parse_amount(limit):
            return f"a budget of {amount} for {meter}: its own is {limit}"
    if grant["expires"] > limits["expires"]:
        return f"that `ttl`: it is {(grant['expires'] - limits['expires']) / 1000:g} s too long"
    if grant.get("approval_ttl", 0) > (max_approval_ttl := limits.get("approval_ttl", 0)):
        return f"an `approval_ttl` over {max_approval_ttl / 1000:g} s"
    return None
