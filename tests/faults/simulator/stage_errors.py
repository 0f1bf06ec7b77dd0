"""Makes a stage's code raise an exception, or kill its process, on selected messages."""

import asyncio
import zlib

from gateline.core import messages
from gateline.core.call_envelope import ToolCall
from gateline.pipeline import _open_stage
from gateline.stages.common.stateless_gate import StatelessGate
from tests.faults.simulator.loop import CURRENT_PROCESS

_MAX_FATAL_CALLS = 2
"""Each costs at least two restarts, and the run must end."""
_FAILING_TYPES = (
    messages.Settlement,
    messages.Dispatch,
    messages.ToolStarted,
    messages.ToolFinished,
    messages.FunctionResult,
    messages.LateResult,
    messages.UnknownOutcome,
    messages.ResolvedOutcome,
    messages.ReconciliationStop,
    messages.RefusedCall,
    messages.Wakeup,
)


class InjectedError(KeyError):
    pass


class StageErrorInjector:
    """A call fails in the stage that its context names. Other messages fail at `error_rate`, for a while."""

    def __init__(self, simulation, error_rate, end_time):
        self._simulation, self._error_rate, self._end_time = simulation, error_rate, end_time
        self._fatal_refs, self._budget_failed_refs = set(), set()

    async def open_stage(self, resources):
        create_processor = await _open_stage(resources)
        return lambda partition: self._wrap_processor(create_processor(partition), resources.spec.name)

    def _wrap_processor(self, processor, stage):
        process_batch, worker = processor.process_batch, CURRENT_PROCESS.get()

        def is_checked(call):
            """False for a copy that the gate drops or refuses before its `check_call` could fail."""
            if isinstance(processor, StatelessGate):
                return call.ref not in processor._failed_refs
            return stage != "budget" or call.ref not in self._budget_failed_refs

        async def process_with_errors(batch, context):
            calls = worker.calls_in_progress[processor] = []
            await process_batch(self._iterate_messages(batch, stage, worker, calls, is_checked), context)
            calls.clear()

        def refuse_and_record(message, context):
            if stage == "budget" and isinstance(message, ToolCall):
                self._budget_failed_refs.add(message.ref)
            return type(processor).refuse_failed_message(processor, message, context)

        processor.process_batch, processor.refuse_failed_message = process_with_errors, refuse_and_record
        return processor

    def _iterate_messages(self, batch, stage, worker, calls, is_checked):
        """Fail after the stage has processed the message, so that its changes must be rolled back."""
        for message in batch:
            yield message
            if isinstance(message, ToolCall):
                calls.append(message.id)
                if f'"poison":"{stage}"' in (message.request or "") and is_checked(message):
                    calls.clear()
                    self._fail_call(message, worker)
            elif self._error_rate and self._is_failing(message, stage):
                self._simulation.increment_count(f"exception on {type(message).__name__}")
                raise InjectedError

    def _fail_call(self, call, worker):
        # Without a cache directory there is no crash marker, so the process would never stop dying.
        is_fatal = worker.cache_directory and '"is_fatal":true' in call.request and not worker.is_dead
        if is_fatal and len(self._fatal_refs | {call.ref}) <= _MAX_FATAL_CALLS:
            self._fatal_refs.add(call.ref)
            self._simulation.increment_count("fatal call")
            worker.kill_process(is_external=False)
            raise asyncio.CancelledError
        self._simulation.increment_count("exception on a call")
        raise InjectedError

    def _is_failing(self, message, stage):
        if not isinstance(message, _FAILING_TYPES) or asyncio.get_running_loop().time() >= self._end_time:
            return False
        ref = getattr(message, "envelope", message).ref
        # A function of the message, so that each retry fails too.
        identity = (
            f"{self._end_time} {stage} {type(message).__name__} {ref} {getattr(message, 'outcome', '')}"
        )
        return zlib.crc32(identity.encode()) % 1000 < self._error_rate * 1000
