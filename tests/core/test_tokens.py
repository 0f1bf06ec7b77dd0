import base64
import json

import pytest

from gateline.core import tokens


def encode_paserk(kind, hexadecimal):
    return f"k4.{kind}." + base64.urlsafe_b64encode(bytes.fromhex(hexadecimal)).decode().rstrip("=")


@pytest.fixture
def load_vectors(shared_data):
    return lambda name: json.loads((shared_data / "paseto" / f"{name}.json").read_text())["tests"]


def test_only_the_signed_paseto_vectors_verify(load_vectors):
    cases, accepted = load_vectors("v4"), []
    signing_key = next(case["public-key"] for case in cases if case["name"] == "4-S-1")
    for case in cases:
        key = encode_paserk("public", case.get("public-key", signing_key))
        try:
            claims = tokens.verify_token(case["token"], key, case["implicit-assertion"].encode())
        except tokens.TokenError:
            continue
        assert claims == json.loads(case["payload"])
        assert tokens.derive_public_key(encode_paserk("secret", case["secret-key"])) == key
        accepted.append(case["name"])
    assert (accepted, len(cases)) == (["4-S-1", "4-S-2", "4-S-3"], 17)


@pytest.mark.parametrize(("name", "count"), [("k4.pid", 5), ("k4.public", 4)])
def test_the_paserk_vectors_are_accepted_and_refused_as_published(load_vectors, name, count):
    assert len(load_vectors(name)) == count
    for case in load_vectors(name):
        key = encode_paserk("public", case["key"])
        if case["expect-fail"]:
            with pytest.raises(tokens.TokenError):
                tokens.compute_key_id(key)
        elif name == "k4.pid":
            assert tokens.compute_key_id(key) == case["paserk"]
        else:
            assert tokens.compute_key_id(case["paserk"]) == tokens.compute_key_id(key)


def test_a_token_names_its_signer_and_verifies_with_that_key_alone():
    secret = tokens.generate_secret_key()
    token, public = tokens.sign_claims({"a": "é"}, secret), tokens.derive_public_key(secret)
    assert tokens.read_signer_id(token) == tokens.compute_key_id(public)
    assert tokens.verify_token(token, public) == {"a": "é"}
    with pytest.raises(tokens.TokenError):
        tokens.verify_token(token, tokens.derive_public_key(tokens.generate_secret_key()))


@pytest.mark.parametrize(
    "token", ["", "v4.public.", "v4.public.AA", "v4.public.é.é", "v4.public.AA.W10", "a.b.c.d.e"]
)
def test_a_malformed_token_is_a_token_error(token):
    with pytest.raises(tokens.TokenError):
        tokens.read_signer_id(token)
    with pytest.raises(tokens.TokenError):
        tokens.verify_token(token, tokens.derive_public_key(tokens.generate_secret_key()))


def test_a_secret_key_given_as_a_public_one_is_refused_and_not_echoed():
    secret = tokens.generate_secret_key()
    with pytest.raises(tokens.TokenError) as refusal:
        tokens.compute_key_id(secret)
    assert secret[10:] not in str(refusal.value)
