"""Handles failures in a gate without transactions: its input repeats, and its output must stay in order."""

from gateline.core.call_envelope import CallEnvelope
from gateline.core.codes import Code
from gateline.core.messages import GateMessage
from gateline.stages.common.context import StageContext
from gateline.stages.common.decisions import Refuse
from gateline.stages.common.gate import CallCheck, GateProcessor, apply_decision
from gateline.stream.processor import ProcessorContext

_FAILED_REFS_KEY = "failed-refs"
_MAX_FAILED_REFS = 100


class StatelessGate(GateProcessor):
    def __init__(self, check_call: CallCheck) -> None:
        super().__init__(check_call)
        self._failed_refs: list[str] = []
        """The latest calls on which this gate failed.

        If a call kills a process that also runs an earlier gate, that gate sends it again after the restart.
        Each copy would kill the process and so cause another copy, unless it is refused unchecked.
        """

    def on_state_restored(self, context: ProcessorContext) -> None:
        self._failed_refs = context.state.get(_FAILED_REFS_KEY) or []

    def refuse_failed_message(self, message: GateMessage, processor_context: ProcessorContext) -> bool:
        context = StageContext(processor_context)
        if isinstance(message, CallEnvelope):
            apply_decision(message, Refuse(Code.INTERNAL_ERROR), context)
            self._failed_refs = [*self._failed_refs, message.ref][-_MAX_FAILED_REFS:]
            context.state.put_value(_FAILED_REFS_KEY, self._failed_refs)
        else:
            # Quarantine would reorder it, and the first stateful gate would then drop it as repeated.
            context.send_message(context.spec.next or "", processor_context.partition, message)
        return True

    def _process_message(self, message: GateMessage, context: StageContext) -> None:
        if self._failed_refs and isinstance(message, CallEnvelope) and message.ref in self._failed_refs:
            return apply_decision(message, Refuse(Code.INTERNAL_ERROR), context)
        return super()._process_message(message, context)
