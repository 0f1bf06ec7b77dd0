"""Verifies the signature that a harness or an issuer puts on each of its records."""

import hmac
from typing import Any

from gateline.core import signing
from gateline.stream.log import Record
from gateline.stream.processor import ProcessorContext


def authenticate_record(
    record: Record, context: ProcessorContext, secret_prefix: str = ""
) -> tuple[str, Any] | None:
    """Return the signer's credential id and its entry among the stage's secrets.

    Any other record is dead-lettered and gets no answer, because its tenant is unknown.
    """
    headers = dict(record.headers)
    credential_id = (headers.get(signing.CREDENTIAL_HEADER) or b"").decode(errors="replace")
    secret = context.control.secrets.get(secret_prefix + credential_id)
    if secret is None or record.value is None:
        context.publish_dead_letter(record.value, "no value" if secret else "no known credential", record)
        return None
    key = bytes.fromhex(secret["key"])
    if (tenant := headers.get(signing.TENANT_HEADER)) is not None:
        key = signing.derive_tenant_key(key, tenant)
    expected_signature = signing.compute_signature(key, record.value)
    if not hmac.compare_digest(expected_signature, headers.get(signing.SIGNATURE_HEADER) or b""):
        context.publish_dead_letter(record.value, "wrong signature", record)
        return None
    return credential_id, secret
