"""The interface that a protocol implements, so that its tools can be imported, pinned and called."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Protocol

from gateline.core.errors import UnavailableError
from gateline.tools.call import Call
from gateline.tools.errors import ToolRefusal

CHANGED_DETAIL = "the tool's definition has changed, so the call was not sent"


class UnauthorizedCall(ToolRefusal):
    """The upstream answered a call with HTTP 401, so it may be sent again with another token."""


class UnauthorizedListing(UnavailableError):
    """The same for a request for its definitions."""


@dataclass(frozen=True)
class Definition:
    """One tool as the upstream describes it. Every field is JSON, and is pinned in `gateline.lock`.

    No field may contain the upstream's address or a secret.
    """

    name: str
    """The upstream's name for the tool, without the toolset's `prefix`."""
    input_schema: dict[str, Any]
    description: str = ""
    title: str | None = None
    output_schema: dict[str, Any] = field(default_factory=dict)
    hints: dict[str, Any] = field(default_factory=dict)
    """What else the upstream says about the tool, for the reviewer. It decides nothing."""
    side_effect: Literal["READ", "WRITE"] = "WRITE"
    """The default, which a rule or the tool's table overrides. READ only if the protocol guarantees it."""
    binding: dict[str, Any] = field(default_factory=dict)
    """What `call_tool` needs beside the name, such as a method and a path. It is published with the tool."""

    def to_dict(self) -> dict[str, Any]:
        return {member.name: getattr(self, member.name) for member in fields(self)}


@dataclass(frozen=True)
class Listing:
    definitions: list[Definition]
    withheld: dict[str, str] = field(default_factory=dict)
    """The reason for each tool that cannot be served, by the upstream's name for it."""
    instructions: str = ""
    """The upstream's text for a model about all of its tools."""
    legacy_digests: dict[str, str] = field(default_factory=dict)
    """By name, the digest that version 0.1.0 wrote to `gateline.toml` for each definition."""


@dataclass(frozen=True)
class ToolRequest:
    """A call that has passed the gates, to the pinned definition `name`."""

    name: str
    binding: Mapping[str, Any]
    arguments: dict[str, Any]
    """Valid under the input schema, with its defaults filled in."""
    table: Mapping[str, Any]
    """The tool's settings: the first matching rule, overridden by its own table. Has `side_effect`."""
    headers: Mapping[str, str] = field(repr=False)
    """The credentials for this call, and the configured `headers`."""
    trace_context: Mapping[str, str]
    """`traceparent`, if the call is part of a trace."""
    call: Call


@dataclass(frozen=True)
class OversizedOutput:
    """Replaces an answer over `MAX_OUTPUT_BYTES`. The fields describe the part that was read."""

    size: int
    digest: str
    """SHA-256."""


class Upstream(Protocol):
    """Created from its table of `gateline.toml` and the project directory, with no I/O.

    It connects when it is first used. The toolset removes credentials from everything that it returns or
    raises, but it must not log a response.
    """

    @property
    def is_live(self) -> bool:
        """Whether the system that runs the tools also lists them.

        If so, the executor compares the definitions with the pinned ones before each call. If not, it never
        lists them, and calls each tool by its published `binding`.
        """

    async def list_definitions(self, headers: Mapping[str, str]) -> Listing:
        """Raises `UnavailableError` if the upstream cannot be reached, and `ConfigError` for bad settings."""

    async def call_tool(self, request: ToolRequest) -> Any:
        """Sends the call at most once, and returns its output as JSON values.

        An answer over `MAX_OUTPUT_BYTES` is not read to its end: return an `OversizedOutput`.
        Raises as `Toolset.run` does. Sets `request.call.function_started` once the upstream has evaluated the
        call, so that even a refusal counts against the `calls` meter.
        """

    async def close(self) -> None:
        """Releases connections and processes. The upstream may be used again afterwards."""
