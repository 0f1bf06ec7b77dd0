"""HMAC signatures on a harness's records. Any Kafka client can compute them."""

import hashlib
import hmac
from functools import lru_cache

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.hmac import HMAC

CREDENTIAL_HEADER = "gateline-credential"
TENANT_HEADER = "gateline-tenant"
SIGNATURE_HEADER = "gateline-signature"


def derive_signing_key(secret: str) -> bytes:
    return hmac.digest(secret.encode(), b"gateline signing key", "sha256")


def derive_broker_password(secret: str) -> str:
    """Independent of the signing key, so the stage that verifies signatures cannot log in as a harness."""
    return hmac.digest(secret.encode(), b"gateline broker password", "sha256").hex()


def derive_tenant_key(signing_key: bytes, tenant: bytes) -> bytes:
    """A credential for a prefix of tenants signs with this, so that the signature covers the tenant."""
    return hmac.digest(signing_key, b"gateline tenant " + tenant, "sha256")


def derive_response_key(signing_key: bytes) -> bytes:
    return hmac.digest(signing_key, b"gateline response key", "sha256")


def derive_request_key(response_key: bytes, request_id: bytes) -> bytes:
    """For an answer that another stage than the issuer encrypts. That stage can read no other answer."""
    return hmac.digest(response_key, b"gateline request " + request_id, "sha256")


@lru_cache(maxsize=4096)
def _create_hmac(key: bytes) -> HMAC:
    """Cached, because HMAC key setup costs more than signing one call."""
    return HMAC(key, SHA256())


def compute_signature(key: bytes, value: bytes) -> bytes:
    mac = _create_hmac(key).copy()
    mac.update(value)
    return mac.finalize().hex().encode()


def compute_fingerprint(secret: str, credential_id: str, tenant: str | None) -> str:
    """Identifies a credential in the public directory, and reveals neither `secret` nor `tenant`."""
    return hashlib.sha256(
        compute_signature(derive_signing_key(secret), f"{credential_id}/{tenant}".encode())
    ).hexdigest()
