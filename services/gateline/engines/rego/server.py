"""The transport through which the Rego evaluator sends requests to an OPA server."""

from typing import Any, Protocol

import orjson

from gateline.core.errors import UnavailableError
from gateline.engines.contract import PolicyError


class OpaTransport(Protocol):
    async def send_request(self, method: str, path: str, body: bytes = b"") -> tuple[int, Any]:
        """Call `/v1/<path>`. Return the status and the JSON response, or raise `UnavailableError`."""

    async def aclose(self) -> None: ...


def parse_response(status: int, body: bytes) -> tuple[int, Any]:
    try:
        return status, orjson.loads(body or b"{}")
    except orjson.JSONDecodeError as error:
        if status == 200:  # such as a number outside the float range, which should fail only that input
            raise PolicyError(f"OPA's answer cannot be read: {error.msg}") from None
        raise UnavailableError(f"OPA's address answered with status {status}, and not as OPA does") from None
