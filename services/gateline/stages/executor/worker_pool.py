"""The tool executions of one process. They continue across an aborted transaction and a rebalance."""

import asyncio
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from typing import Any

from gateline.core.call_envelope import Outcome, ToolCall
from gateline.core.catalog import RECONCILER, SideEffect, ToolSpec
from gateline.core.codes import Code
from gateline.core.limits import MAX_LAUNCH_DELAY_MS, MAX_OUTPUT_BYTES
from gateline.core.messages import ExecutionResult, FunctionCall
from gateline.stages.executor import results
from gateline.stages.executor.output_limits import OutputLimits
from gateline.stages.executor.token_client import TokenClient
from gateline.stages.executor.upstream_health import UpstreamHealth
from gateline.stream.log import Log
from gateline.stream.position import WorkerReport
from gateline.telemetry.spans import start_tool_span
from gateline.tools import Call, ToolRefusal, Toolset
from gateline.tools.call import TokenSource
from gateline.tools.imported.toolset import ImportedToolset
from gateline.tools.toolset import FunctionRunner

_FREE_WORKERS_PER_RESERVED_CALL = 4
_LATE_LAUNCH_DETAIL = (
    f"the executor could not launch the tool within {MAX_LAUNCH_DELAY_MS // 1000} s of its checks"
)


def get_execution_id(call: ToolCall) -> str:
    """An auxiliary function can run while the tool does, or while its own earlier request hangs."""
    return f"{call.ref}/{call.function}/{call.sequence}" if isinstance(call, FunctionCall) else call.ref


@dataclass(eq=False, slots=True)
class ToolExecution:
    envelope: ToolCall
    partition: int
    timeout: float
    max_timeout: float
    """Seconds after which even a WRITE is cancelled."""
    request: dict[str, Any] = field(default_factory=dict)
    """Parsed before the start is recorded, since a later error would make the outcome unknown."""
    token: str = field(default_factory=lambda: secrets.token_hex(8))
    """Identifies this attempt in the committed `started/` state entry."""
    spec: ToolSpec | None = None
    oauth_resource: str | None = None
    """The upstream's URL as applied, if it is called as each person."""
    task: asyncio.Task[None] | None = None
    timer: asyncio.TimerHandle | None = None
    result: ExecutionResult | None = None
    function_started: bool = False
    """Valid once `result` is set."""
    is_timed_out: bool = False
    is_stuck: bool = False
    is_reported_unknown: bool = False
    reserve_time: int = 0
    """The monotonic time at which the call was checked and its start was recorded."""
    finish_time: int = 0
    """The monotonic time at which `result` was set."""

    @property
    def id(self) -> str:
        return get_execution_id(self.envelope)

    @property
    def output_size(self) -> int:
        return len((self.result and self.result.output) or "")


class WorkerPool:
    def __init__(self, toolset: Toolset, size: int, log: Log, request_restart: Callable[[str], None]) -> None:
        self.toolset, self._log, self._request_restart = toolset, log, request_restart
        self.executions: defaultdict[int, dict[str, ToolExecution]] = defaultdict(dict)
        """By partition and `id`. An execution is removed once its outcome is committed."""
        self.listeners: dict[int, Callable[[ToolExecution | None], None]] = {}
        self.get_monotonic_ms = log.get_monotonic_ms
        self.max_output_bytes = MAX_OUTPUT_BYTES
        self.output_limits = OutputLimits(log.get_monotonic_ms)
        self.token_client: TokenClient | None = None
        self._function_runner = toolset if isinstance(toolset, FunctionRunner) else None
        self.upstream_health = UpstreamHealth(toolset, self.notify_capacity)
        self._size, self._is_closed = size, False
        self._reserve_size = max(size // 8, min(size // 4, 8))
        self._active: set[ToolExecution] = set()
        self._overdue: set[ToolExecution] = set()
        """The active executions that have timed out."""
        self._tenant_counts: Counter[str] = Counter()
        self._tool_counts: Counter[str] = Counter()
        self._pair_counts: Counter[tuple[str, str]] = Counter()

    def can_run(self, tool: ToolSpec) -> bool:
        """An imported toolset runs whatever `apply` publishes, and compares it with its upstream itself."""
        return isinstance(self.toolset, ImportedToolset) or self.toolset.get_digest(tool.name) == tool.digest

    def has_capacity(self, tenant: str, tool: str) -> bool:
        """The last workers are reserved for callers that occupy few, since a running call may never return.

        Half of the reserve is open to a tenant that has few calls to this tool. The other half is open only
        if both the tenant and the tool have few calls in all, so no tenant and no tool can exhaust it.
        """
        if not self.output_limits.has_capacity(tenant, tool, self._pair_counts[tenant, tool]):
            return False
        free_count = self._size - len(self._active)
        if free_count > self._reserve_size:
            return True
        if free_count * 2 > self._reserve_size:
            count = self._pair_counts[tenant, tool]
        else:
            count = max(self._tenant_counts[tenant], self._tool_counts[tool])
        return count * _FREE_WORKERS_PER_RESERVED_CALL < free_count

    def is_in_slow_start(self, tenant: str, tool: str) -> bool:
        """True if `has_capacity` may change with time alone."""
        return self._pair_counts[tenant, tool] > 0 and self.output_limits.is_in_slow_start(tenant, tool)

    def has_overdue_attempt(self, call: FunctionCall) -> bool:
        """True if an earlier request for the same function and call has timed out and is still running."""
        prefix = f"{call.ref}/{call.function}/"
        return any(execution.id.startswith(prefix) for execution in self._overdue)

    def build_report(self) -> WorkerReport | None:
        if not (self._overdue or self.upstream_health.report):
            return None
        overdue_counts = Counter(execution.envelope.tool for execution in self._overdue)
        return WorkerReport(self._size, dict(overdue_counts), self.upstream_health.report)

    def reserve_worker(self, execution: ToolExecution) -> None:
        self.executions[execution.partition][execution.id] = execution
        execution.reserve_time = self._log.get_monotonic_ms()
        self._active.add(execution)
        self._update_counts(execution.envelope, 1)
        tenant, tool = execution.envelope.tenant, execution.envelope.tool
        self.output_limits.set_held_bytes(tenant, execution, self.output_limits.get_estimate(tenant, tool))

    def remove_execution(self, execution: ToolExecution) -> None:
        if self.executions[execution.partition].get(execution.id) is execution:
            del self.executions[execution.partition][execution.id]
        self.output_limits.set_held_bytes(execution.envelope.tenant, execution, 0)
        if execution.task is None:
            self._release_worker(execution)

    def launch_execution(self, execution: ToolExecution) -> None:
        self.output_limits.record_launch(execution.envelope.tenant, execution.envelope.tool)
        execution.task = asyncio.create_task(self._run_tool(execution))
        execution.timer = asyncio.get_running_loop().call_later(
            execution.timeout, self._handle_timeout, execution
        )

    def cancel_executions(self) -> None:
        self._is_closed = True
        for execution in self._active:
            if execution.task and execution.timer:
                execution.task.cancel()
                execution.timer.cancel()

    async def _run_tool(self, execution: ToolExecution) -> None:
        envelope = execution.envelope
        call = None
        try:
            request, execution.request = execution.request, {}
            if self._log.get_monotonic_ms() - execution.reserve_time > MAX_LAUNCH_DELAY_MS:
                # After an outage, the grant may be revoked, or the call resolved as not done and retried.
                execution.result = ExecutionResult(
                    Outcome.NOT_DONE, Code.DEADLINE_PASSED, detail=_LATE_LAUNCH_DETAIL
                )
            else:
                call = _build_call(envelope, request, self._log)
                call.spec = execution.spec
                if execution.oauth_resource and self.token_client:
                    fetch_token = partial(self.token_client.fetch_token, envelope)
                    call.token_source = TokenSource(execution.oauth_resource, fetch_token)
                with start_tool_span(envelope):
                    execution.result = await self._invoke_toolset(envelope, request["arguments"], call)
        except asyncio.CancelledError:
            execution.result = results.build_no_response_result(envelope, "the tool did not finish in time")
        except Exception as error:
            # Closing the toolset raises an error in each call that is still running. That is not the tool's.
            execution.result = (
                results.build_no_response_result(envelope, results.INTERRUPTED_DETAIL)
                if self._is_closed
                else results.build_error_result(envelope, error)
            )
        execution.function_started = call is not None and call.function_started
        if execution.timer:
            execution.timer.cancel()
        self._record_output(execution)
        self._release_worker(execution)
        self._notify_listeners(execution)

    async def _invoke_toolset(
        self, envelope: ToolCall, arguments: dict[str, Any], call: Call
    ) -> ExecutionResult:
        if not isinstance(envelope, FunctionCall):
            output = await self.toolset.run(envelope.tool, arguments, call)
            return results.build_output_result(output, self.max_output_bytes)
        if self._function_runner is None:
            raise ToolRefusal(f"the toolset cannot run a {envelope.function}")
        output = await self._function_runner.run_function(envelope.tool, envelope.function, arguments, call)
        if envelope.function == RECONCILER:
            return results.build_reconciler_result(output, self.max_output_bytes)
        return results.build_output_result(output, envelope.max_output_bytes)

    def _record_output(self, execution: ToolExecution) -> None:
        envelope, size = execution.envelope, execution.output_size
        if size:
            self.output_limits.record_output(envelope.tenant, envelope.tool, size)
        is_awaited = (
            execution.partition in self.listeners
            and self.executions[execution.partition].get(execution.id) is execution
        )
        self.output_limits.set_held_bytes(envelope.tenant, execution, size if is_awaited else 0)
        execution.finish_time = self._log.get_monotonic_ms()

    def remove_listener(self, partition: int) -> None:
        """Call this when the process loses `partition`. Its running tools continue, in case it returns."""
        del self.listeners[partition]
        for execution in list(self.executions[partition].values()):
            self.output_limits.set_held_bytes(execution.envelope.tenant, execution, 0)
            if execution.task is None:
                self.remove_execution(execution)

    def notify_capacity(self) -> None:
        """Let every partition check its queue and its waiting outputs again."""
        self._notify_listeners(None)

    def _handle_timeout(self, execution: ToolExecution) -> None:
        execution.is_timed_out = True
        self._overdue.add(execution)
        # A WRITE is not cancelled, because its late result makes a manual resolution unnecessary.
        if execution.task and execution.envelope.side_effect != SideEffect.WRITE:
            execution.task.cancel()
        execution.timer = asyncio.get_running_loop().call_later(
            max(execution.max_timeout - execution.timeout, 1), self._handle_max_timeout, execution
        )
        self._notify_listeners(execution)

    def _handle_max_timeout(self, execution: ToolExecution) -> None:
        execution.is_stuck = True
        if execution.task:
            execution.task.cancel()
        execution.timer = asyncio.get_running_loop().call_later(1, self._check_exhaustion)

    def _check_exhaustion(self) -> None:
        # A stopping executor starts no calls, and would wait for an overdue WRITE until its `max_timeout`.
        if sum(execution.is_stuck for execution in self._overdue) * 2 >= self._size and all(
            execution.is_stuck or execution.envelope.side_effect is not SideEffect.WRITE
            for execution in self._overdue
        ):
            # Only a process restart releases a stuck thread.
            self._request_restart(
                "half of the workers are occupied by tools that never return: restart the executor"
            )

    def _release_worker(self, execution: ToolExecution) -> None:
        if execution in self._active:
            self._active.remove(execution)
            self._update_counts(execution.envelope, -1)
        if execution in self._overdue:
            self._overdue.remove(execution)
            if not execution.is_stuck:
                self._check_exhaustion()

    def _update_counts(self, envelope: ToolCall, change: int) -> None:
        self._tenant_counts[envelope.tenant] += change
        self._tool_counts[envelope.tool] += change
        self._pair_counts[envelope.tenant, envelope.tool] += change

    def _notify_listeners(self, execution: ToolExecution | None) -> None:
        for listener in self.listeners.values():
            listener(execution)


def _build_call(envelope: ToolCall, request: dict[str, Any], log: Log) -> Call:
    return Call(
        tenant=envelope.tenant,
        agent=envelope.claims["agent"],
        on_behalf_of=envelope.claims["on_behalf_of"],
        mode=envelope.mode,
        id=envelope.id,
        idempotency_key=envelope.key,
        context=request["context"],
        resource=request.get("resource"),
        cost={meter: Decimal(amount) for meter, amount in (envelope.cost or {}).items()},
        log=log,
        traceparent=envelope.trace,
    )
