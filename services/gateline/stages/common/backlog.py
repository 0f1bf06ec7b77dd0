"""Messages that a gate has consumed and not yet processed, in one queue for each tenant."""

import sys
from collections.abc import Callable, Iterator
from functools import partial

import msgspec

from gateline.core.call_envelope import CallEnvelope
from gateline.core.codes import Code
from gateline.core.messages import Acknowledgment, AdmissionProbe, RelayedMessage
from gateline.stages.common.context import StageContext
from gateline.stream.fair_queue import FairQueue
from gateline.stream.state import StateStore

type TenantMessage = CallEnvelope | RelayedMessage | AdmissionProbe

_MESSAGE_OVERHEAD_BYTES = 4096
_NEVER = sys.maxsize


def get_tenant(message: TenantMessage) -> str:
    if isinstance(message, CallEnvelope | Acknowledgment | AdmissionProbe):
        return message.tenant
    return message.envelope.tenant


def _get_ref(message: TenantMessage) -> str:
    if isinstance(message, CallEnvelope | Acknowledgment):
        return message.ref or ""
    return "" if isinstance(message, AdmissionProbe) else message.envelope.ref


def estimate_size(message: TenantMessage) -> int:
    """Return the size of the message's request, plus as many bytes as cost the same as a message."""
    envelope = message if isinstance(message, CallEnvelope) else getattr(message, "envelope", None)
    return _MESSAGE_OVERHEAD_BYTES + len((envelope and envelope.request) or "")


class Backlog:
    queue: FairQueue[TenantMessage]

    def restore_queue(self, state: StateStore) -> None:
        self.queue = FairQueue(state, TenantMessage)  # type: ignore[arg-type]

    def enqueue_message(self, tenant: str, message: TenantMessage) -> None:
        self.queue.enqueue_item(tenant, message, estimate_size(message), _NEVER)

    def dequeue_messages(
        self, has_capacity: Callable[[str], bool], context: StageContext
    ) -> Iterator[TenantMessage]:
        """Yield from each tenant in turn while it has capacity, until the transaction is full."""
        for message in self.queue.dequeue_ready(has_capacity, context.now, lambda _: _NEVER):
            yield message
            if context.processor_context.is_full:
                return

    def process_message[M: TenantMessage](
        self, message: M, process: Callable[[M, StageContext], None], context: StageContext
    ) -> None:
        """Call `process` on a dequeued message, and treat its errors as the runtime treats those on input."""
        progress = context.processor_context.progress
        actions = [partial(process, message, context)]
        if isinstance(message, CallEnvelope):
            actions.append(partial(context.refuse_call, message, Code.INTERNAL_ERROR))
        progress.process_queued_call(
            _get_ref(message), *actions, lambda: progress.quarantine_content(msgspec.json.encode(message))
        )
