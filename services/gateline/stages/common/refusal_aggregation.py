"""Bounds what a caller without a valid grant can add to the journal and the audit chain, which are permanent.

Refusals at the first gate are identical if they have one tenant, code and grant. The first in each second is
journaled at once, like any other refusal. The rest of that second share one event, which is journaled when
the second ends. `detail` is neither compared nor stored for them, because the caller can vary it at will.
"""

from msgspec import Struct

from gateline.core.call_events import RefusedEvent
from gateline.core.limits import MAX_DETAIL_LENGTH
from gateline.core.messages import RefusedCall
from gateline.stages.common.context import StageContext, build_event
from gateline.stream.topology import load_topology

AGGREGATED_GATE = "grant"

REFUSAL_WINDOW_MS = 1000
_KEY_PREFIX = "refusals/"


class RefusalWindow(Struct, omit_defaults=True, gc=False):
    """The state entry `refusals/TENANT/CODE/GRANT`."""

    end_time: int
    event: RefusedEvent | None = None
    """The refusals after the first."""


def record_refusal(refusal: RefusedCall, context: StageContext) -> int:
    """Publish the result, and journal or count the refusal. Return when to call `flush_windows`."""
    envelope, code, grant = refusal.envelope, refusal.code, refusal.envelope.grant
    key = f"{_KEY_PREFIX}{envelope.tenant}/{code}/{grant['id'] if grant else ''}"
    if (window := context.state.load_value(key, RefusalWindow)) is None:
        window = RefusalWindow(context.now - context.now % REFUSAL_WINDOW_MS + REFUSAL_WINDOW_MS)
        context.refuse_call(envelope, code, refusal.detail, gate=refusal.gate)
    else:
        if context.observer:
            context.observer.record_event(envelope, "refused", code, refusal.gate)
        if window.event is None:
            window.event = build_event(
                RefusedEvent,
                envelope,
                context.control,
                time=context.now,
                payloads={},
                gate=refusal.gate,
                code=code,
            )
        else:
            window.event.count += 1
            window.event.last_ref = envelope.ref
        detail = refusal.detail and refusal.detail[:MAX_DETAIL_LENGTH]
        context.publish_result(envelope, code.status, code=code, message=code.message, detail=detail)
    context.state.put_value(key, window)
    return window.end_time


def flush_windows(context: StageContext) -> int | None:
    """Journal and delete the windows that have ended. Return the end time of the others, if there are any."""
    processor_context, journal_topic = context.processor_context, load_topology().stages["audit"].input
    next_time = None
    for key in context.state.list_keys(_KEY_PREFIX):
        window = context.state.load_value(key, RefusalWindow)
        assert window is not None, "`key` comes from `list_keys`"
        # A window that has not begun was opened before the broker's clock was set back.
        if window.end_time - REFUSAL_WINDOW_MS <= context.now < window.end_time:
            next_time = window.end_time
            continue
        context.state.delete_value(key)
        if window.event:
            processor_context.send_message(journal_topic, processor_context.partition, window.event)
    return next_time
