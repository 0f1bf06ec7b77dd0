"""The executor stage. It launches a tool only after the call's `ToolStarted` message is committed."""

from collections.abc import Iterable
from functools import partial
from operator import attrgetter
from typing import cast

import msgspec

from gateline.core.call_envelope import Outcome, ToolCall
from gateline.core.catalog import RECONCILER, SideEffect, ToolSpec
from gateline.core.codes import Code, Refusal
from gateline.core.control import ToolsetDeploymentEntry
from gateline.core.grants import check_grant_active
from gateline.core.limits import MAX_ATTEMPTS, MAX_OUTPUT_BYTES
from gateline.core.messages import (
    ChangedTools,
    ExecutionResult,
    ExecutorInput,
    ExecutorMessage,
    FunctionCall,
    FunctionResult,
    OutputProbe,
    ToolDeclined,
    ToolFinished,
    ToolStarted,
    TrimRequest,
)
from gateline.stages.common.decisions import check_tool_enabled, get_unchanged_tool
from gateline.stages.common.resources import ProcessorFactory, StageResources
from gateline.stages.executor import output_limits
from gateline.stages.executor.results import INTERRUPTED_DETAIL, build_no_response_result
from gateline.stages.executor.token_client import TokenClient
from gateline.stages.executor.worker_pool import ToolExecution, WorkerPool
from gateline.stream.fair_queue import FairQueue
from gateline.stream.position import UpstreamReport, WorkerReport
from gateline.stream.processor import Processor, ProcessorContext
from gateline.tools import load_toolset

_QUEUE_POLL_MS = 1000
_MIN_LONG_QUEUE = 256
_MAX_WRITE_OUTPUT_DELAY_MS = 10_000
"""While the output of a WRITE waits, a crash would make its outcome unknown."""

_decoder: msgspec.json.Decoder[ExecutorInput] = msgspec.json.Decoder(ExecutorInput)


class StartedCall(msgspec.Struct, omit_defaults=True, gc=False):
    call: ToolCall | FunctionCall = msgspec.field(name="ticket")
    """Whole only if it may be attempted again."""
    attempt: int
    token: str
    is_reported_unknown: bool = msgspec.field(default=False, name="unknown")


async def open_stage(resources: StageResources) -> ProcessorFactory:
    settings = resources.config.tools[resources.spec.toolset or ""]
    toolset = resources.toolset or load_toolset(settings, resources.config.root)
    await resources.exit_stack.enter_async_context(toolset.serve_tools())
    worker_pool = WorkerPool(toolset, settings.workers, resources.log, resources.request_restart)
    worker_pool.token_client = TokenClient(resources.log, resources.spec.toolset or "")
    resources.exit_stack.push_async_callback(worker_pool.token_client.aclose)
    resources.exit_stack.callback(worker_pool.cancel_executions)
    return lambda partition: Executor(worker_pool, partition)


class Executor(Processor[ExecutorInput]):
    def __init__(self, worker_pool: WorkerPool, partition: int) -> None:
        super().__init__()
        self._worker_pool, self._partition = worker_pool, partition
        self._executions, self._limits = worker_pool.executions[partition], worker_pool.output_limits
        self._queue: FairQueue[ToolCall] | None = None
        self._updated_executions: dict[ToolExecution, None] = {}
        self._clock_offset = 0
        """The stage's time minus the monotonic time."""
        self._orphan_refs: list[str] = []
        self._upstream_report: UpstreamReport | None = None
        """As of the last batch, whose position holds it."""
        self._reported_digests: dict[str, str] | None = None
        """In the last `ChangedTools`, or None until one has replaced an earlier process's."""
        self._launch_on_commit: list[ToolExecution] = []
        self._remove_on_commit: list[ToolExecution] = []
        worker_pool.listeners[partition] = self._on_execution_update

    def on_state_restored(self, context: ProcessorContext) -> None:
        """Reconcile the `started/` entries in state with the executions in this process."""
        self._queue, self._updated_executions = FairQueue(context.state, ToolCall | FunctionCall), {}  # type: ignore[arg-type]
        self._launch_on_commit, self._remove_on_commit = [], []
        started_calls = {
            key.removeprefix("started/"): context.state.load_value(key, StartedCall)
            for key in context.state.list_keys("started/")
        }
        for ref, execution in list(self._executions.items()):
            if (started := started_calls.get(ref)) is None or started.token != execution.token:
                self._worker_pool.remove_execution(execution)
                continue
            execution.is_reported_unknown = started.is_reported_unknown
            del started_calls[ref]
            if execution.task is None:
                self._launch_on_commit.append(execution)
            elif execution.result or execution.is_timed_out:
                self._updated_executions[execution] = None
        self._orphan_refs, self._reported_digests = list(started_calls), None
        has_work = self._orphan_refs or self._updated_executions or self._launch_on_commit or self._queue
        self._worker_pool.upstream_health.track_catalog(context.control)
        # The first batch also replaces an earlier process's report about the upstream.
        self.next_wakeup_time = 0 if has_work or self._worker_pool.upstream_health.is_tracked else None

    def decode_message(self, content: bytes, context: ProcessorContext) -> ExecutorInput:
        message = _decoder.decode(content)
        if not 0 <= message.partition < context.control.deployment["partitions"]:
            raise ValueError("`partition` is not a partition number of this deployment")
        return message

    async def process_batch(self, messages: Iterable[ExecutorInput], context: ProcessorContext) -> None:
        assert self._queue is not None, "on_state_restored() comes first"
        while self._orphan_refs and not context.is_full:
            self._recover_orphan(self._orphan_refs.pop(), context)
        for execution in list(self._updated_executions):
            if not context.is_full and execution.output_size < output_limits.LARGE_OUTPUT_BYTES:
                self._record_result(execution, context)
        for message in messages:
            if isinstance(message, OutputProbe):
                self._limits.windows[message.tenant].acknowledge_probe(
                    message, self._worker_pool.get_monotonic_ms()
                )
                self._worker_pool.notify_capacity()
            elif self._check_or_decline(message, context):
                self._enqueue_call(message)
        if not self.is_stopping:
            for call in self._queue.dequeue_ready(self._has_capacity, context.now, attrgetter("deadline")):
                context.progress.process_queued_call(
                    call.ref,
                    partial(self._start_queued_call, call, context),
                    partial(_decline_call, call, Code.INTERNAL_ERROR, context),
                )
                if context.is_full:
                    break
        self._queue.save_changes()
        self._record_large_results(context)
        self._report_upstream(context)
        self._clock_offset = context.now - self._worker_pool.get_monotonic_ms()
        delay = 0 if context.is_full else self._compute_delay()
        self.next_wakeup_time = delay and context.now + delay

    def refuse_failed_message(self, message: ExecutorInput, context: ProcessorContext) -> bool:
        if isinstance(message, ToolCall):
            _decline_call(message, Code.INTERNAL_ERROR, context)
        return True

    def delegate_trim(self, before_offset: int, context: ProcessorContext) -> None:
        _send_report(
            self._partition, TrimRequest(self._partition, before_offset), context, is_background=True
        )

    def on_commit(self) -> None:
        for execution in self._remove_on_commit:
            self._worker_pool.remove_execution(execution)
        if any(
            execution.output_size >= output_limits.LARGE_OUTPUT_BYTES for execution in self._remove_on_commit
        ):
            self._worker_pool.notify_capacity()
        for execution in self._launch_on_commit:
            self._worker_pool.launch_execution(execution)
        self._launch_on_commit, self._remove_on_commit = [], []

    def on_partition_revoked(self) -> None:
        # Otherwise a newer executor already owns the partition.
        if self._worker_pool.listeners.get(self._partition) == self._on_execution_update:
            self._worker_pool.remove_listener(self._partition)

    @property
    def worker_report(self) -> WorkerReport | None:
        return self._worker_pool.build_report()

    @property
    def has_backlog(self) -> bool:
        return bool(self._queue or self._orphan_refs)

    @property
    def has_running_work(self) -> bool:
        return any(execution.result or not execution.is_stuck for execution in self._executions.values())

    @property
    def has_unreported_work(self) -> bool:
        return any(not execution.is_reported_unknown for execution in self._executions.values())

    def _report_upstream(self, context: ProcessorContext) -> None:
        health = self._worker_pool.upstream_health
        self._upstream_report = health.report
        digests = health.report.changed_digests if health.report else {}
        if health.is_tracked and digests != self._reported_digests:
            self._reported_digests = digests
            _send_report(self._partition, ChangedTools(digests), context)

    def _enqueue_call(self, call: ToolCall) -> None:
        assert self._queue is not None, "on_state_restored() comes first"
        self._queue.enqueue_item(f"{call.tenant}/{call.tool}", call, len(call.request or ""), call.deadline)

    def _start_queued_call(self, call: ToolCall, context: ProcessorContext) -> None:
        if tool := self._check_or_decline(call, context):
            self._record_start(call, tool, context)

    def _has_capacity(self, queue_name: str) -> bool:
        return self._worker_pool.has_capacity(*queue_name.split("/", 1))

    def _check_or_decline(self, call: ToolCall, context: ProcessorContext) -> ToolSpec | None:
        try:
            return self._check_before_start(call, context)
        except Refusal as refusal:
            _decline_call(call, refusal.code, context)
            return None

    def _check_before_start(self, call: ToolCall, context: ProcessorContext) -> ToolSpec:
        """Repeat the checks whose result can change while a call is queued or parked, and return the tool."""
        if context.control.restores and context.control.list_pending_reports():
            raise Refusal(Code.RECOVERY_REQUIRED)  # It may have run since the snapshot.
        if not isinstance(call, FunctionCall):  # A stage may need its answer after the grant has ended.
            check_grant_active(call.claims, context.control, context.now)
            if call.tenant in context.control.suspended:
                raise Refusal(Code.TENANT_SUSPENDED)
            if context.control.missing_topics and context.control.is_audit_unavailable(call.tenant):
                raise Refusal(Code.AUDIT_UNAVAILABLE)
        elif call.function == RECONCILER and self._worker_pool.has_overdue_attempt(call):
            raise Refusal(Code.DEADLINE_PASSED)  # Otherwise one call's attempts would occupy every worker.
        if context.now >= call.deadline:
            raise Refusal(Code.DEADLINE_PASSED)
        check_tool_enabled(call, context.control)  # A reconciler stops too, since it may resend the request.
        tool = get_unchanged_tool(call, context.control)
        if not self._worker_pool.can_run(tool):
            raise Refusal(Code.TOOL_CHANGED)
        if not tool.supports_mode(call.mode):
            raise Refusal(Code.MODE_FORBIDDEN)
        return tool

    def _record_start(self, call: ToolCall, tool: ToolSpec, context: ProcessorContext) -> None:
        if not isinstance(call, FunctionCall):
            report = ToolStarted(call.ref, context.now, call.attempt)
            _send_report(call.partition, report, context, is_background=True)
        max_timeout = context.control.deployment["max_tool_timeout"]
        execution = ToolExecution(call, self._partition, tool.timeout, max_timeout, call.parse_request())
        execution.spec = tool
        execution.oauth_resource = cast(ToolsetDeploymentEntry, context.control.deployment).get(
            "oauth_resource"
        )
        context.state.insert_value(f"started/{execution.id}", _describe_start(execution))
        context.output_bytes += len(call.request or "")
        self._worker_pool.max_output_bytes = context.control.scale_size_limit(MAX_OUTPUT_BYTES)
        self._worker_pool.reserve_worker(execution)
        self._launch_on_commit.append(execution)

    def _on_execution_update(self, execution: ToolExecution | None) -> None:
        if execution and self._executions.get(execution.id) is execution:
            self._updated_executions[execution] = None
        if self.next_wakeup_time == 0:
            self.wakeup_event.set()
        elif (delay := 0 if execution and execution.is_timed_out else self._compute_delay()) is not None:
            # A timeout, and a return after it, also change `worker_report`.
            wakeup_time = delay and self._worker_pool.get_monotonic_ms() + self._clock_offset + delay
            self.next_wakeup_time = min(wakeup_time, self.next_wakeup_time or wakeup_time)
            self.wakeup_event.set()

    def _compute_delay(self) -> int | None:
        """Return the milliseconds until a batch has work, since even an empty one costs a transaction."""
        if self._upstream_report is not self._worker_pool.upstream_health.report:
            return 0
        now, delays = self._worker_pool.get_monotonic_ms(), []
        for execution in self._updated_executions:
            if self._is_sendable(execution, now):
                return 0
            pause = self._limits.windows[execution.envelope.tenant].resume_time - now
            delays.append(pause if pause > 0 else _QUEUE_POLL_MS)
        for name in self._queue.list_names() if self._queue and not self.is_stopping else ():
            if self._has_capacity(name):
                return 0
            is_in_slow_start = self._worker_pool.is_in_slow_start(*name.split("/", 1))
            delays.append(output_limits.RAMP_INTERVAL_MS if is_in_slow_start else _QUEUE_POLL_MS)
        return min(delays, default=None)

    def _is_sendable(self, execution: ToolExecution, now: int) -> bool:
        """Large outputs go only as fast as they are settled, or small results would queue behind them."""
        call = execution.envelope
        return (
            execution.output_size < output_limits.LARGE_OUTPUT_BYTES
            or self.is_stopping
            or (
                call.side_effect is SideEffect.WRITE
                and now - execution.finish_time >= _MAX_WRITE_OUTPUT_DELAY_MS
            )
            or self._limits.windows[call.tenant].has_capacity(now)
        )

    def _record_large_results(self, context: ProcessorContext) -> None:
        now = self._worker_pool.get_monotonic_ms()
        for execution in list(self._updated_executions):
            if not context.is_full and self._is_sendable(execution, now):
                call = execution.envelope
                self._record_result(execution, context)
                if position := self._limits.windows[call.tenant].record_send(execution.output_size, now):
                    _send_report(call.partition, OutputProbe(call.tenant, position, self._partition), context)

    def _record_result(self, execution: ToolExecution, context: ProcessorContext) -> None:
        call = execution.envelope
        del self._updated_executions[execution]
        if self._executions.get(execution.id) is not execution:
            return
        result = execution.result or build_no_response_result(call, "the tool did not finish in time")
        is_running = execution.result is None and result.outcome is Outcome.UNKNOWN
        if not (is_running and execution.is_reported_unknown):
            _send_result(
                call,
                result,
                context,
                function_ran=execution.function_started,
                is_running=is_running,
                is_background=self._has_long_queue(call, context),
            )
        if is_running:
            execution.is_reported_unknown = True
            context.state.put_value(f"started/{execution.id}", _describe_start(execution))
        else:
            context.state.delete_value(f"started/{execution.id}")
            self._remove_on_commit.append(execution)

    def _has_long_queue(self, call: ToolCall, context: ProcessorContext) -> bool:
        """A caller with many calls queued gains more from larger transactions than from a prompt result."""
        assert self._queue is not None, "on_state_restored() comes first"
        if (name := f"{call.tenant}/{call.tool}") not in context.memo:
            context.memo[name] = self._queue.count_items(name) >= _MIN_LONG_QUEUE
        return bool(context.memo[name])

    def _recover_orphan(self, ref: str, context: ProcessorContext) -> None:
        """Retry or finish a call that was started by a process that no longer owns the partition."""
        started = context.state.load_value(f"started/{ref}", StartedCall)
        assert started is not None, "`ref` comes from `list_keys`"
        context.state.delete_value(f"started/{ref}")
        call = started.call
        if call.side_effect is not SideEffect.WRITE and started.attempt < MAX_ATTEMPTS:
            call.attempt = started.attempt + 1
            self._enqueue_call(call)
        else:
            _send_result(call, build_no_response_result(call, INTERRUPTED_DETAIL), context, is_orphan=True)


def _describe_start(execution: ToolExecution) -> StartedCall:
    call = stored_call = execution.envelope
    if call.side_effect is SideEffect.WRITE:
        stored_call = ToolCall(
            call.id,
            call.ref,
            call.tenant,
            call.partition,
            call.received,
            tool=call.tool,
            side_effect=call.side_effect,
        )
    return StartedCall(stored_call, call.attempt, execution.token, execution.is_reported_unknown)


def _decline_call(call: ToolCall, code: Code, context: ProcessorContext) -> None:
    if isinstance(call, FunctionCall):
        _send_function_result(call, ExecutionResult(Outcome.NOT_DONE, code), context)
    elif call.attempt == 1:
        _send_report(call.partition, ToolDeclined(call.ref, code), context)
    else:
        _send_result(call, build_no_response_result(call, INTERRUPTED_DETAIL), context)


def _send_result(
    call: ToolCall,
    result: ExecutionResult,
    context: ProcessorContext,
    *,
    function_ran: bool = False,
    is_running: bool = False,
    is_orphan: bool = False,
    is_background: bool = False,
) -> None:
    if isinstance(call, FunctionCall):
        _send_function_result(call, result, context)
        return
    message = ToolFinished(
        ref=call.ref,
        outcome=result.outcome,
        code=result.code,
        detail=result.detail,
        error=result.error,
        omitted=result.omitted,
        function_ran=function_ran and result.outcome is Outcome.NOT_DONE,
        is_running=is_running,
        is_orphan=is_orphan,
    )
    if result.output is not None:
        message.output = msgspec.Raw(result.output)
    _send_report(call.partition, message, context, is_background=is_background)


def _send_function_result(call: FunctionCall, result: ExecutionResult, context: ProcessorContext) -> None:
    message = FunctionResult(call.ref, call.function, call.sequence)
    if call.function == RECONCILER and result.outcome is Outcome.DONE:
        message.is_done, message.omitted = True, result.omitted
    if result.output is None:
        message.code, message.detail = result.code or Code.TOOL_FAILED, result.error or result.detail
    else:
        message.output = msgspec.Raw(result.output)
    context.send_message(call.reply_topic, call.partition, message)


def _send_report(
    partition: int, message: ExecutorMessage, context: ProcessorContext, *, is_background: bool = False
) -> None:
    context.send_message(context.spec.writes[0], partition, message, is_background=is_background)
