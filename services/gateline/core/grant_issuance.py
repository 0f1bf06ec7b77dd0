"""Builds and signs a new grant's claims, for the operator and for the issuer stage."""

from collections.abc import Iterable, Mapping
from datetime import timedelta
from decimal import Decimal, InvalidOperation
from typing import Any

from msgspec import UNSET

from gateline.core import grants, ids, meters, times, tokens
from gateline.core.catalog import SideEffect
from gateline.core.contracts import find_violation
from gateline.core.control import Control
from gateline.core.durations import parse_duration
from gateline.core.errors import ConfigError, GrantScopeError
from gateline.core.grants import GrantTokenClaims
from gateline.core.limits import MAX_GRANT_LENGTH
from gateline.core.messages import LabelUpdate
from gateline.core.names import check_name
from gateline.core.operator_events import GrantIssuedEvent
from gateline.core.pseudonyms import serialize_name
from gateline.core.sessions import check_session_name, compute_session_expiry, compute_session_id

Amount = Decimal | float | str
Duration = timedelta | float | str

DEFAULT_TTL = 3600
_MAX_TTL = 10 * 365 * 86_400


def build_grant_claims(
    tenant: str,
    agent: str,
    on_behalf_of: str | None,
    capabilities: Iterable[str],
    ceiling: str | None,
    budget: Mapping[str, Amount],
    ttl: Duration | None,
    profile: Mapping[str, Any],
    *,
    now: int,
    epoch: int,
    approval_ttl: Duration | None = None,
) -> GrantTokenClaims:
    """Return the claims. `capabilities` extends the profile's; every other argument overrides it."""
    capability_names = [
        *profile.get("capabilities", ()),
        *([capabilities] if isinstance(capabilities, str) else capabilities),
    ]
    if not capability_names:
        raise ConfigError("a grant needs at least one capability")
    ceiling = (ceiling or profile.get("ceiling") or SideEffect.READ).upper()
    if ceiling not in list(SideEffect):
        raise ConfigError(f"the ceiling must be READ, PROPOSE or WRITE, not {ceiling!r}")
    ttl_seconds = parse_duration((profile.get("ttl") or DEFAULT_TTL) if ttl is None else ttl)
    if ttl_seconds > _MAX_TTL:
        raise ConfigError(f"`ttl` is {ttl_seconds:,.0f} s; the limit is ten years ({_MAX_TTL:,} s)")
    claims: GrantTokenClaims = {
        "aud": grants.AUDIENCE,
        "jti": ids.generate_id(now),
        "iat": times.to_text(now),
        "exp": times.to_text(now + round(ttl_seconds * 1000)),
        "tenant": tenant,
        "sub": check_name("agent", agent),
        "on_behalf_of": None if on_behalf_of is None else check_name("person", on_behalf_of),
        "capabilities": sorted({check_name("capability", name) for name in capability_names}),
        "ceiling": SideEffect(ceiling),
        "budget": {
            check_name("meter", meter): _format_budget_amount(meter, amount)
            for meter, amount in {**profile.get("budget", {}), **budget}.items()
        },
        "epoch": epoch,
    }
    if approval_ttl is None:
        approval_ttl = profile.get("approval_ttl")
    if approval_ttl:  # 0 overrides the profile's.
        claims["approval_ttl"] = round(min(parse_duration(approval_ttl), _MAX_TTL) * 1000)
    return claims


def join_session(claims: GrantTokenClaims, name: str, secret: bytes) -> LabelUpdate:
    """Add the session to `claims`. The result keeps its labels for the grant's lifetime, even if unused."""
    session_id = compute_session_id(secret, claims.get("on_behalf_of"), check_session_name(name))
    claims["session"], claims["session_id"] = name, session_id
    expiry = compute_session_expiry(times.from_text(claims["exp"]), is_named=True)
    return LabelUpdate(claims["tenant"], session_id, expiry, [])


def sign_grant(
    claims: GrantTokenClaims, secret_key: str, control: Control
) -> tuple[str, GrantIssuedEvent, bytes | None]:
    """Return the token, the event that must be journaled before it is handed out, and the name payload."""
    if violation_message := find_violation("grant", claims):
        raise ConfigError(violation_message)
    pseudonym = control.get_pseudonym(claims["tenant"], person := claims.get("on_behalf_of"))
    if grants.is_person_revoked(claims["tenant"], pseudonym, claims["epoch"], control):
        raise GrantScopeError(
            f"{person} is revoked: an operator can lift that with `gateline grant reinstate`"
        )
    if len(token := tokens.sign_claims(claims, secret_key)) > MAX_GRANT_LENGTH:
        raise ConfigError(
            f"the grant's token would be over 1 MiB ({len(token):,} bytes), the limit for a"
            " proposal's `grant`: use fewer or shorter `capabilities`"
        )
    event = GrantIssuedEvent(
        grant=claims["jti"],
        agent=claims["sub"],
        expires=times.from_text(claims["exp"]),
        on_behalf_of=pseudonym,
        capabilities=claims["capabilities"],
        ceiling=claims["ceiling"],
        budget=claims["budget"],
        session=claims.get("session_id", UNSET),
        approval_ttl=claims.get("approval_ttl", UNSET),
        signer=tokens.read_signer_id(token),
        profile=claims.get("profile", UNSET),
        parent=claims["ancestors"][-1]["id"] if "ancestors" in claims else UNSET,
        signed_in=claims.get("signed_in", UNSET),
        period=claims.get("period", UNSET),
    )
    if not person or person == pseudonym:
        return token, event, None
    event.name_payload, content = serialize_name(claims["jti"], person)
    return token, event, content


def _format_budget_amount(meter: str, amount: Amount) -> str:
    try:
        decimal_amount = Decimal(str(amount))
        if decimal_amount.is_finite() and decimal_amount >= 0 and abs(decimal_amount.adjusted()) < 40:
            return meters.format_amount(decimal_amount.copy_abs())
    except InvalidOperation:
        pass
    raise ConfigError(
        f"the budget for {meter} must be a number that is not negative, such as 500 or 0.25, not {amount!r}"
    )
