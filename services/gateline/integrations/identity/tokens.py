"""Verifies the provider's access tokens and ID tokens, and reads the person from their claims."""

import hashlib
import hmac
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache
from joserfc import jws, jwt
from joserfc.errors import ClaimError, JoseError

from gateline.core.access_rules import Access, match_rules
from gateline.core.people import derive_name
from gateline.core.settings import IdentitySettings
from gateline.integrations.identity.errors import AccessDeniedError, InsufficientScopeError, InvalidTokenError
from gateline.integrations.identity.provider import IdentityProvider, ProviderState

CLOCK_LEEWAY = 30
"""Seconds by which the provider's clock may differ."""
_ALGORITHMS = [f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)]
_REGISTRY = jws.JWSRegistry(algorithms=[*_ALGORITHMS, "EdDSA", "Ed25519"], strict_check_header=False)
_REGISTRY.max_header_length = 8192  # Some providers put a certificate's thumbprints or chain there.
_MAX_TOKEN_LENGTH = 64 * 2**10
_MAX_CACHED_TOKENS = 20_000
_CLIENT_CLAIMS = ("client_id", "azp", "cid", "appid")


@dataclass(frozen=True, slots=True)
class Person:
    name: str
    """Derived from `id_claim`. Grants record it as `on_behalf_of`, and verdicts as `approver`."""
    display_name: str
    client: str
    """Derived from the id of the OAuth client that holds the token. Grants record it as the agent."""
    access: tuple[Access, ...]
    """The matching rows of `[[identity.access]]`, in order. It is never empty."""


@dataclass(frozen=True, slots=True)
class _VerifiedToken:
    person: Person
    expires_at: float
    key_id: str | None
    state: ProviderState


class TokenVerifier:
    """Its methods raise `InvalidTokenError`, `AccessDeniedError` or `UnavailableError`."""

    def __init__(self, provider: IdentityProvider) -> None:
        self.provider, self._settings = provider, provider.settings
        self._verified: LRUCache[tuple[bytes, str], _VerifiedToken] = LRUCache(_MAX_CACHED_TOKENS)

    async def verify_access_token(self, token: str, audience: str) -> Person:
        cache_key = hashlib.sha256(token.encode(errors="replace")).digest(), audience
        cached = self._verified.get(cache_key)
        # Each fetch creates a new state, so a token is verified again once the keys may have changed.
        if (
            cached
            and time.time() < cached.expires_at
            and cached.state is await self.provider.load_state(cached.key_id)
        ):
            return cached.person
        claims, key_id, state = await self._verify_token(token, audience)
        scopes = {*_list_scopes(claims.get("scope")), *_list_scopes(claims.get("scp"))}
        for scope in self._settings.required_scopes:
            # Entra's tokens have only the last segment of a scope such as api://ID/gateline.
            if scopes.isdisjoint((scope, scope.rpartition("/")[2])):
                raise InsufficientScopeError(f"the token does not have the scope {scope}")
        person = read_person(claims, self._settings)
        self._verified[cache_key] = _VerifiedToken(person, claims["exp"] + CLOCK_LEEWAY, key_id, state)
        return person

    async def verify_id_token(self, token: str, client_id: str, nonce: str) -> Person:
        claims, _, _ = await self._verify_token(token, client_id)
        if claims.get("azp", client_id) != client_id:
            raise InvalidTokenError("the ID token was issued to another client")
        if not hmac.compare_digest(ascii(claims.get("nonce")), ascii(nonce)):
            raise InvalidTokenError("the ID token's nonce is not that of this sign-in")
        return read_person(claims, self._settings)

    async def _verify_token(
        self, token: str, audience: str
    ) -> tuple[dict[str, Any], str | None, ProviderState]:
        state = await self.provider.load_state(key_id := _read_key_id(token))
        claims = None
        for key in state.select_keys(key_id):
            with suppress(JoseError, ValueError, TypeError):
                claims = jwt.decode(token, key, registry=_REGISTRY).claims
                break
        if not isinstance(claims, dict):
            raise InvalidTokenError("the token is not signed with a current key of the identity provider")
        try:
            jwt.JWTClaimsRegistry(
                leeway=CLOCK_LEEWAY,
                iss={"essential": True, "value": state.metadata.issuer},
                aud={"essential": True, "value": audience},
                exp={"essential": True},
            ).validate(claims)
        except ClaimError as error:
            expected = {"iss": state.metadata.issuer, "aud": audience}.get(error.claim)
            problem = f"is not {expected}" if expected else "is missing or invalid, or out of date"
            raise InvalidTokenError(f"the token's claim {error.claim} {problem}") from None
        except JoseError, TypeError:
            raise InvalidTokenError("the token has expired, or its claims are invalid") from None
        if not isinstance(claims["iss"], str) or not math.isfinite(claims["exp"]):
            raise InvalidTokenError("the token's claim iss or exp is invalid")
        return claims, key_id, state


def read_person(claims: Mapping[str, Any], settings: IdentitySettings) -> Person:
    """Raises `AccessDeniedError` unless `claims` identify a person who matches an access row."""
    person_id = _find_claim(claims, settings.id_claim)
    if not (isinstance(person_id, str) and person_id):
        raise AccessDeniedError(f"the token has no claim {settings.id_claim}: check identity.id_claim")
    if settings.id_claim == "email" and claims.get("email_verified", True) not in (True, "true"):
        raise AccessDeniedError("the provider has not verified the token's email address")
    groups = _find_claim(claims, settings.groups_claim)
    group_list = groups if isinstance(groups, list) else [groups]
    access = tuple(match_rules(settings.access, {group for group in group_list if isinstance(group, str)}))
    # Entra replaces a long list by one of these claims. A row for everyone must not apply in its place.
    if groups is None and (not access or "_claim_names" in claims or "hasgroups" in claims):
        raise AccessDeniedError(
            f"the token has no claim {settings.groups_claim}: have the provider add it, or set"
            " identity.groups_claim. A provider may omit it for a person with no groups or too many"
        )
    if not access:
        raise AccessDeniedError("none of the token's groups matches a row of [[identity.access]]")
    display_name = _find_claim(claims, settings.display_claim)
    client = next((claims[name] for name in _CLIENT_CLAIMS if isinstance(claims.get(name), str)), "")
    return Person(
        derive_name(person_id),
        (display_name if isinstance(display_name, str) and display_name else person_id)[:200],
        derive_name(client or "unknown-client"),
        access,
    )


def _read_key_id(token: str) -> str | None:
    """Reject a malformed token or another algorithm here, so that it causes no request to the provider."""
    try:
        if len(token) > _MAX_TOKEN_LENGTH:
            raise ValueError
        header = jws.extract_compact(token.encode("ascii"), registry=_REGISTRY).headers()
        algorithm, key_id = header["alg"], header.get("kid")
    except JoseError, ValueError, TypeError, LookupError, AttributeError, RecursionError:
        raise InvalidTokenError("the token is not a signed JWT") from None
    if algorithm not in (_REGISTRY.allowed or ()) or not isinstance(key_id, str | None):
        raise InvalidTokenError("the token is not signed with RSA, ECDSA or EdDSA")
    return key_id


def _find_claim(claims: Mapping[str, Any], name: str) -> Any:
    """`name` is a claim's name, or else a dotted path such as `realm_access.roles`."""
    if name in claims:
        return claims[name]
    value: Any = claims
    for key in name.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _list_scopes(claim: object) -> list[str]:
    if isinstance(claim, list):
        return [scope for scope in claim if isinstance(scope, str)]
    return claim.split() if isinstance(claim, str) else []
