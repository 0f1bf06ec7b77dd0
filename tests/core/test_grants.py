import pytest

from gateline.core import ids, times, tokens
from gateline.core.codes import Refusal
from gateline.core.control import Control
from gateline.core.grants import check_grant_active, read_grant

KEY = tokens.generate_secret_key()
PUBLIC = tokens.derive_public_key(KEY)
KEYS = {tokens.compute_key_id(PUBLIC): {"public": PUBLIC}}
NOW, EXPIRES = 1_900_000_000_000, 1_900_000_060_000
CLAIMS = {
    "aud": "gateline.grant",
    "jti": ids.generate_id(NOW),
    "iat": times.to_text(NOW),
    "exp": times.to_text(EXPIRES),
    "tenant": "acme",
    "sub": "bot",
    "capabilities": ["bank:pay"],
    "ceiling": "WRITE",
    "budget": {"usd": "0.3"},
    "epoch": 7,
}
GRANT = read_grant(tokens.sign_claims(CLAIMS, KEY), KEYS)


def get_refusal_code(check, *arguments):
    try:
        check(*arguments)
    except Refusal as refusal:
        return refusal.code
    return None


def build_control(*entries):
    control = Control()
    control.grant_keys = dict(KEYS)
    for key, value, offset in entries:
        control.apply_record(key.encode(), value, offset)
    return control


@pytest.mark.parametrize(
    "invalid_claim",
    [
        {"aud": "gateline.verdict"},
        {"capabilities": ["bank:*"]},
        {"ceiling": "ROOT"},
        {"budget": {"usd": "-1"}},
        {"budget": {"usd": 1}},
        {"exp": "2030-01-01T00:00:00"},
        {"exp": "never"},
        {"admin": True},
    ],
    ids=str,
)
def test_a_signed_grant_with_a_wrong_claim_is_invalid(invalid_claim):
    assert (
        get_refusal_code(read_grant, tokens.sign_claims(CLAIMS | invalid_claim, KEY), KEYS) == "grant_invalid"
    )


@pytest.mark.parametrize("missing_claim", CLAIMS)
def test_a_signed_grant_that_lacks_a_claim_is_invalid(missing_claim):
    claims = {name: value for name, value in CLAIMS.items() if name != missing_claim}
    assert get_refusal_code(read_grant, tokens.sign_claims(claims, KEY), KEYS) == "grant_invalid"


def test_another_key_cannot_sign_even_under_our_keys_id():
    forged = tokens.sign_claims(CLAIMS, tokens.generate_secret_key())
    relabelled = forged.rpartition(".")[0] + "." + tokens.sign_claims(CLAIMS, KEY).rpartition(".")[2]
    assert [get_refusal_code(read_grant, token, KEYS) for token in (forged, relabelled)] == [
        "grant_invalid"
    ] * 2


def test_a_grant_ends_at_its_expiry_to_the_millisecond():
    codes = [
        get_refusal_code(check_grant_active, GRANT, build_control(), now) for now in (EXPIRES - 1, EXPIRES)
    ]
    assert codes == [None, "grant_expired"]


@pytest.mark.parametrize(
    ("entry", "code"),
    [
        ((f"revoked_grants/acme/{CLAIMS['jti']}", b"true", 9), "grant_revoked"),
        ((f"revoked_grants/globex/{CLAIMS['jti']}", b"true", 9), None),
        (("revoked_agents/acme/bot", b"true", 7), "grant_revoked"),
        (("revoked_agents/acme/bot", b"true", 6), None),
        (("revoked_agents/globex/bot", b"true", 9), None),
        ((f"grant_keys/{GRANT['signer']}", None, 9), "grant_revoked"),
    ],
    ids=["its id", "other tenant's id", "its agent", "agent, earlier", "other tenant's agent", "its key"],
)
def test_a_revocation_covers_exactly_what_it_names(entry, code):
    assert get_refusal_code(check_grant_active, GRANT, build_control(entry), NOW) == code
