"""What the SDK does not pass between a request and its transport."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import httpx2

from gateline.tools.imported.upstream import OversizedOutput


@dataclass
class Exchange:
    """One call, listing or handshake. The SDK sends each message in the context of the task that wrote it."""

    headers: Mapping[str, str] | None = field(default=None, repr=False)
    """None selects those of the latest listing."""
    responses: list[httpx2.Response] = field(default_factory=list)
    """To each POST, in order."""
    raw_results: list[dict[str, Any]] = field(default_factory=list)
    """As the server sent them, before validation."""
    is_oversized: bool = False
    omitted_output: OversizedOutput | None = None

    @property
    def is_unauthorized(self) -> bool:
        return bool(self.responses) and self.responses[-1].status_code == 401


current_exchange: ContextVar[Exchange] = ContextVar("gateline_mcp_exchange")
