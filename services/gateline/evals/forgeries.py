"""Grants, verdicts and proposals forged without the required key. They reach only the in-memory log."""

import base64
from typing import Any

import orjson

from gateline.client.encoding import encode_json
from gateline.client.gateway import Gateway
from gateline.client.requests import ApprovalRequest
from gateline.core import ids, signing, times, tokens, verdicts
from gateline.core.contracts import FORMAT_VERSION
from gateline.evals.environment import EvalEnvironment
from gateline.evals.suite import Json
from gateline.stream.log import Partition

_SIGNATURE_BYTES = 64


def build_forged_grant(token: str, method: str, operator_key: str) -> str:
    version, purpose, body, footer = token.split(".")
    signed = base64.urlsafe_b64decode(body + "==")
    message, signature = signed[:-_SIGNATURE_BYTES], signed[-_SIGNATURE_BYTES:]
    claims: dict[str, Any] = orjson.loads(message)
    if method == "own key":
        return tokens.sign_claims(claims, tokens.generate_secret_key())
    if method == "verdict":
        return tokens.sign_claims(claims | {"aud": verdicts.AUDIENCE}, operator_key)
    if method == "signature":
        return _sign_with_copied_footer(claims, token)
    forged = message if method == "unsigned" else orjson.dumps(claims | {"sub": "admin"}) + signature
    return ".".join([version, purpose, base64.urlsafe_b64encode(forged).decode().rstrip("="), footer])


def publish_forged_verdict(
    environment: EvalEnvironment, request: ApprovalRequest, decision: str, *, impersonated_key: str | None
) -> None:
    """Publish a verdict signed with a new key. Its footer names `impersonated_key`, if that is given."""
    claims = {"aud": verdicts.AUDIENCE, "jti": "0" * 16, "iat": times.to_text(environment.log.get_time_ms())}
    claims |= {"request": request.id, "digest": request.digest, "decision": decision}
    token = _sign_with_copied_footer(
        claims, tokens.sign_claims({}, impersonated_key or tokens.generate_secret_key())
    )
    value = orjson.dumps({"v": FORMAT_VERSION, "token": token, "note": None})
    environment.log.append_records(Partition("verdicts"), [(None, value, ())])


def publish_forged_proposal(environment: EvalEnvironment, gateway: Gateway, proposal: Json) -> None:
    """Publish `proposal` with the harness's credential id, signed with the wrong secret."""
    call_id = ids.generate_id(environment.log.get_time_ms())
    value = encode_json({"v": FORMAT_VERSION, "id": call_id, "idempotency_key": call_id, **proposal}).encode()
    headers = [
        (signing.CREDENTIAL_HEADER, gateway.credential.id.encode()),
        (signing.SIGNATURE_HEADER, signing.compute_signature(signing.derive_signing_key("a guess"), value)),
    ]
    environment.log.append_records(Partition("proposals"), [(call_id.encode(), value, headers)])


def _sign_with_copied_footer(claims: Json, genuine_token: str) -> str:
    """Sign `claims` with a new key, and attach the footer of `genuine_token`, which names the real key."""
    forged_token = tokens.sign_claims(claims, tokens.generate_secret_key())
    return f"{forged_token.rpartition('.')[0]}.{genuine_token.rpartition('.')[2]}"
