"""How the issuer's and the on-call client send a request to their stage."""

from typing import Any

import msgspec

from gateline.client.request_dispatcher import RequestDispatcher
from gateline.core import signing
from gateline.core.errors import ConfigError


def encode_request(request: msgspec.Struct) -> bytes:
    try:
        return msgspec.json.encode(request)
    except (TypeError, UnicodeEncodeError) as error:
        raise ConfigError(f"an argument cannot be sent as JSON: {error}") from None


async def send_signed_request(
    dispatcher: RequestDispatcher,
    request_id: bytes,
    value: bytes,
    *,
    credential_id: str,
    key: bytes,
    timeout: float,
) -> Any:
    """Sign `value` with `key`, and return the response, or None after `timeout` seconds."""
    headers = [
        (signing.CREDENTIAL_HEADER, credential_id.encode()),
        (signing.SIGNATURE_HEADER, signing.compute_signature(key, value)),
    ]
    with dispatcher.register_waiter(request_id) as waiter:
        dispatcher.enqueue_request((request_id, value, headers), waiter)
        return await waiter.wait_for_response(timeout)
