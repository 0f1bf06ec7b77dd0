"""PASETO v4.public, for grants, verdicts and chain heads, with PASERK keys; v4.local for encryption."""

import base64
import secrets
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import orjson
import pyseto

from gateline.core.errors import GatelineError

_PREFIX = "v4.public."
_SIGNATURE_BYTES = 64


class TokenError(GatelineError):
    """A token or a key is malformed, or a signature is invalid."""


def generate_secret_key() -> str:
    return pyseto.Key.from_asymmetric_key_params(4, d=secrets.token_bytes(32)).to_paserk()


def derive_public_key(secret_key: str) -> str:
    _parse_key(secret_key, "secret")
    # A k4.secret is the 32-byte seed followed by the public key.
    public = _decode_base64(secret_key.removeprefix("k4.secret."))[32:]
    return pyseto.Key.from_asymmetric_key_params(4, x=public).to_paserk()


def compute_key_id(public_key: str) -> str:
    return _parse_key(public_key, "public").to_paserk_id()


def sign_claims(claims: Mapping[str, Any], secret_key: str) -> str:
    return pyseto.encode(
        _parse_key(secret_key, "secret"), orjson.dumps(claims), _build_footer(secret_key)
    ).decode()


def read_signer_id(token: str) -> str:
    """The id of the key that the token claims to be signed with."""
    try:
        signer = orjson.loads(_decode_base64(token.split(".")[3]))["kid"]
    except IndexError, KeyError, TypeError, ValueError:
        signer = None
    if not isinstance(signer, str):
        raise TokenError("the token's footer has no key id")
    return signer


def read_unverified_claims(token: str) -> Any:
    """Decode the claims without verifying the signature. Raises `LookupError` or `ValueError`."""
    return orjson.loads(_decode_base64(token.split(".")[2])[:-_SIGNATURE_BYTES])


def verify_token(token: str, public_key: str, assertion: bytes = b"") -> Any:
    """Verify only the signature, and return the claims."""
    if not token.startswith(_PREFIX):
        raise TokenError("the token is not PASETO v4.public")
    key = _parse_key(public_key, "public")
    try:
        payload = pyseto.decode(key, token, implicit_assertion=assertion).payload
        assert isinstance(payload, bytes)
        return orjson.loads(payload)
    except (pyseto.PysetoError, ValueError) as error:
        raise TokenError("the token's signature is invalid") from error


def encrypt_claims(claims: Mapping[str, Any], key: bytes, assertion: bytes = b"") -> str:
    local_key = pyseto.Key.new(4, "local", key)
    return pyseto.encode(local_key, orjson.dumps(claims), implicit_assertion=assertion).decode()


def decrypt_claims(token: str, key: bytes, assertion: bytes = b"") -> Any:
    try:
        payload = pyseto.decode(pyseto.Key.new(4, "local", key), token, implicit_assertion=assertion).payload
    except (pyseto.PysetoError, ValueError) as error:
        raise TokenError("the token cannot be decrypted with this key") from error
    assert isinstance(payload, bytes)
    return orjson.loads(payload)


def _decode_base64(text: str) -> bytes:
    return base64.urlsafe_b64decode(text + "==")


@lru_cache(maxsize=64)
def _build_footer(secret_key: str) -> bytes:
    return orjson.dumps({"kid": compute_key_id(derive_public_key(secret_key))})


@lru_cache(maxsize=1024)
def _parse_key(paserk: str, kind: str) -> pyseto.KeyInterface:
    try:
        if paserk.startswith(f"k4.{kind}."):
            return pyseto.Key.from_paserk(paserk)
    except pyseto.PysetoError, ValueError:
        pass
    raise TokenError(f"that is not a {kind} key: expected a PASERK that starts with 'k4.{kind}.'")
