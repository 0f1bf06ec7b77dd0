"""What a gate's `check_call(envelope, context)` receives and returns."""

from dataclasses import dataclass
from typing import Any, Protocol

from gateline.core.call_envelope import ToolCall
from gateline.core.catalog import ToolSpec
from gateline.core.codes import Code, Refusal, Status
from gateline.core.control import Control
from gateline.core.messages import ExecutionResult
from gateline.stream.state import StateStore


class GateContext(Protocol):
    """All that a gate may depend on. A batch can be rolled back and processed again."""

    now: int
    """The broker's time in milliseconds."""
    state: StateStore
    """Only a gate that is `stateful` in the topology may write it."""
    control: Control
    was_clock_set_back: bool
    """True while stored times may be too late, because the broker's clock was ahead."""
    memo: dict[Any, Any]
    """For values that stay valid only while `now` and `control` do not change."""

    def get_latest_time(self, grant_id: str, epoch: int | None = None) -> int:
        """Return the time to compare with a grant's expiry. It is later than `now` if the clock went back."""


@dataclass(frozen=True, slots=True)
class Pass:
    """Forward the call, with whatever the gate has added to its envelope."""

    stage: str | None = None
    """A stage to send it to instead of the next one."""


@dataclass(frozen=True, slots=True)
class Refuse:
    """End the call and release what it holds. A function that a gate calls may raise `Refusal` instead."""

    code: Code
    detail: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class EarlierCall:
    """The call whose result a retry gets."""

    id: str
    ref: str | None = None
    """None for a rejected call."""
    is_status_only: bool = False
    """The caller may not see its output."""
    since: int = 0
    approval_id: str | None = None
    finished: int | None = None
    is_stale: bool = False


@dataclass(frozen=True, slots=True)
class Answer:
    """End the call with a result although no tool ran, and release what it holds."""

    result: ExecutionResult | Status
    """A status if `earlier_call` is still open."""
    earlier_call: EarlierCall | None = None


type GateDecision = Pass | Refuse | Answer

PASS = Pass()


def check_tool_enabled(call: ToolCall, control: Control) -> None:
    if control.is_tool_disabled(call.tool, call.tenant):
        raise Refusal(Code.TOOL_DISABLED)


def get_unchanged_tool(call: ToolCall, control: Control) -> ToolSpec:
    """Return the call's tool. Raises `Refusal` if it was changed or removed after the capability gate."""
    spec = control.tools.get(call.tool)
    if spec is None or not spec.matches_digest(call.tool_digest):
        raise Refusal(Code.TOOL_CHANGED)
    return spec
