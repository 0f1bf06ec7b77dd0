import asyncio
import base64
import time
from contextlib import aclosing
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from joserfc import jwt
from joserfc.jwk import ECKey, OctKey

from gateline.config import parse_config
from gateline.core.errors import ConfigError, UnavailableError
from gateline.core.names import is_name
from gateline.core.people import derive_name
from gateline.integrations.identity import tokens
from gateline.integrations.identity.errors import AccessDeniedError, InsufficientScopeError, InvalidTokenError
from gateline.integrations.identity.provider import (
    MAX_KEY_AGE,
    MIN_FETCH_INTERVAL,
    REFRESH_INTERVAL,
    IdentityProvider,
)
from gateline.integrations.identity.tokens import TokenVerifier, read_person
from tests.deployment import wait_until
from tests.integrations.identity.support import AUDIENCE, build_settings, generate_key


def parse_identity(issuer_url="https://login.example", **keys):
    return parse_config(build_settings(issuer_url, **keys), Path()).identity


@pytest.fixture
def clock():
    return SimpleNamespace(now=0)


@pytest.fixture
async def verify(provider, clock):
    async with aclosing(IdentityProvider(parse_identity(provider.url), lambda: clock.now)) as client:
        verifier = TokenVerifier(client)
        yield lambda token, audience=AUDIENCE: verifier.verify_access_token(token, audience)


async def test_valid_token_gives_person_and_rows_in_order(provider, verify):
    token = provider.sign_token(groups=["globex-readers", "support", "other"], email="ann@acme.example")
    person = await verify(token)
    assert (person.name, person.display_name, person.client) == ("ann", "ann@acme.example", "editor")
    assert [(row.tenant, row.rule["profile"]) for row in person.access] == [
        ("acme", "support"),
        ("globex", "reader"),
    ]
    with pytest.raises(InvalidTokenError, match="aud"):
        await verify(token, "api://other")


@pytest.mark.parametrize(
    "claims",
    [
        {"aud": "api://other"},
        {"aud": ["api://other"]},
        {"aud": None},
        {"iss": "https://other.example"},
        {"iss": None},
        {"exp": 1000},
        {"exp": None},
        {"exp": "never"},
        {"nbf": 2**40},
        {"iat": 2**40},
    ],
    ids=str,
)
async def test_token_with_wrong_claim_is_refused(provider, verify, claims):
    with pytest.raises(InvalidTokenError):
        await verify(provider.sign_token(**claims))


async def test_token_with_wrong_signature_or_algorithm_is_refused(provider, verify):
    key = provider.keys[0]
    _, payload, _ = (valid_token := provider.sign_token()).split(".")
    claims = jwt.decode(valid_token, key).claims
    unsigned_header = base64.urlsafe_b64encode(b'{"alg":"none"}').rstrip(b"=").decode()
    for token in (
        provider.sign_token(key=ECKey.generate_key("P-256", {"kid": key.kid})),
        jwt.encode({"alg": "HS256", "kid": key.kid}, claims, OctKey.import_key(key["x"] + key["y"])),
        f"{unsigned_header}.{payload}.",
        valid_token.replace(payload, provider.sign_token("bob").split(".")[1]),
        *("", "opaque", "a.b.c", "W10.W10.W10", "é.é.é"),
    ):
        with pytest.raises(InvalidTokenError):
            await verify(token)


async def test_cached_token_is_refused_once_expired(provider, verify, monkeypatch):
    await verify(token := provider.sign_token(exp=int(time.time()) - 10))
    monkeypatch.setattr(tokens, "CLOCK_LEEWAY", 0)
    monkeypatch.setattr(tokens, "time", SimpleNamespace(time=lambda: time.time() + 60))
    with pytest.raises(InvalidTokenError):
        await verify(token)


async def test_scope_is_required_in_either_claim(provider, verify):
    await verify(provider.sign_token(scope=None, scp=["gateline"]))
    with pytest.raises(InsufficientScopeError, match="gateline"):
        await verify(provider.sign_token(scope="openid gateline-other"))


async def test_missing_and_unmatched_groups_have_different_errors(provider, verify):
    with pytest.raises(AccessDeniedError, match="has no claim groups"):
        await verify(provider.sign_token(groups=None))
    with pytest.raises(AccessDeniedError, match="none of the token's groups"):
        await verify(provider.sign_token(groups=["sales", "-readers", "../x-readers"]))


def test_row_for_everyone_does_not_apply_if_provider_truncated_groups():
    settings = parse_identity(access=[{"group": "*", "tenant": "acme", "profile": "reader"}])
    assert read_person({"sub": "ann"}, settings).access[0].tenant == "acme"
    with pytest.raises(AccessDeniedError, match="has no claim groups"):
        read_person({"sub": "ann", "_claim_names": {"groups": "src1"}}, settings)


def test_claims_may_be_nested_and_email_must_be_verified():
    settings = parse_identity(id_claim="email", groups_claim="realm_access.roles")
    claims = {"email": "ann@acme.example", "realm_access": {"roles": ["support"]}}
    assert read_person(claims, settings).name == "ann@acme.example"
    with pytest.raises(AccessDeniedError, match="not verified"):
        read_person(claims | {"email_verified": False}, settings)


async def test_rotated_key_is_accepted_and_withdrawn_key_is_refused(provider, verify, clock):
    await verify(old_token := provider.sign_token())
    provider.keys, clock.now = [generate_key()], MIN_FETCH_INTERVAL
    await verify(provider.sign_token())
    with pytest.raises(InvalidTokenError):
        await verify(old_token)


async def test_keys_are_refreshed_without_an_unknown_key_id(provider, verify, clock):
    await verify(old_token := provider.sign_token())
    provider.keys, clock.now = [generate_key()], REFRESH_INTERVAL

    async def is_refused():
        (result,) = await asyncio.gather(verify(old_token), return_exceptions=True)
        return isinstance(result, InvalidTokenError)

    await wait_until(is_refused)


async def test_unknown_key_ids_cause_one_fetch_per_interval(provider, verify, clock):
    for interval_count in (1, 2):
        for _ in range(3):
            attempts = (verify(provider.sign_token(key=generate_key())) for _ in range(10))
            errors = await asyncio.gather(*attempts, return_exceptions=True)
            assert {type(error) for error in errors} == {InvalidTokenError}
        assert provider.request_counts["/jwks_uri"] == interval_count
        clock.now += MIN_FETCH_INTERVAL


async def test_outage_admits_only_known_keys_and_only_for_a_time(provider, verify, clock):
    await verify(token := provider.sign_token())
    provider.is_available, clock.now = False, REFRESH_INTERVAL
    with pytest.raises(UnavailableError):
        await verify(provider.sign_token(key=generate_key()))
    await verify(token)
    clock.now = MAX_KEY_AGE
    with pytest.raises(UnavailableError):
        await verify(token)
    provider.is_available, clock.now = True, MAX_KEY_AGE + MIN_FETCH_INTERVAL
    await verify(token)


@given(st.text(min_size=1) | st.sampled_from(["auth0|123", "Ann", "ann", "a" * 300, "ann\n"]))
def test_every_id_gets_a_valid_name_of_its_own(provider_id):
    name = derive_name(provider_id)
    assert is_name("person", name) and name == name.lower()
    for other_id in {provider_id.upper(), provider_id.lower(), name, provider_id + "|"} - {provider_id}:
        assert derive_name(other_id) != name


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"issuer_url": "http://login.example"}, "identity.issuer_url: .* use https"),
        ({"access": [{"group": "a", "profile": "support"}]}, r"access\[0\]: needs either a tenant"),
        ({"access": [{"group": "a", "tenant": "acme"}]}, "gives no access"),
        ({"access": [{"group": "{tenant}", "profile": "suport"}]}, "no profile 'suport'.*support"),
        ({"access": [{"group": "{tenant}", "auditor": True, "roles": ["a"]}]}, "roles has no effect"),
        ({"console_client_id": None}, "set identity.console_client_id"),
        ({"audience": "console", "scopes": ["openid"]}, "an ID token would pass"),
    ],
)
def test_invalid_settings_name_their_key(keys, expected):
    with pytest.raises(ConfigError, match=expected):
        parse_identity(**keys)


async def test_old_keys_are_not_used_after_a_fetch_fails_unexpectedly(provider, verify, clock, monkeypatch):
    await verify(token := provider.sign_token())
    monkeypatch.setattr(IdentityProvider, "_fetch_state", Mock(side_effect=OverflowError))
    clock.now = MAX_KEY_AGE
    for error_type in OverflowError, UnavailableError:
        with pytest.raises(error_type):
            await verify(token)
