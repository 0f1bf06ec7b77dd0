"""The state machine of a lock. Its first queued call holds it, and only that call's settlement releases it.

A call joins the queues of all its locks at once, so every queue has the same order and none can deadlock.
The waiting calls themselves are kept by the resource stage, which also enforces their deadlines.
"""

from collections.abc import Iterable
from enum import Enum, auto

from msgspec import Struct

from gateline.core.messages import Wakeup
from gateline.core.stage_field_types import Ref
from gateline.stages.common.context import StageContext
from gateline.stages.idempotency.release_history import get_release_history

MAX_QUEUE_LENGTH = 1000


class LockEntry(Struct, omit_defaults=True, gc=False):
    """The state entry `lock/NAME/DIGEST`. A free lock has none."""

    queue: list[Ref]
    is_unknown: bool = False
    """The holder's outcome is unknown."""


class LockEvent(Enum):
    """What happened to one of a lock's calls."""

    REQUESTED = auto()
    UNKNOWN = auto()
    ENDED = auto()
    """It has a known outcome, or is parked."""
    ABANDONED = auto()
    """It needs other locks, and has not run."""


class LockStatus(Enum):
    """A lock as one call sees it, in order of precedence among the call's locks."""

    HELD = 0
    QUEUED = 1
    REFUSED = 2


def apply_event(lock_ids: Iterable[str], ref: str, event: LockEvent, context: StageContext) -> LockStatus:
    """Apply `event` of the call `ref` to each of its locks. The status matters only for `REQUESTED`."""
    statuses = [_apply_to_lock(lock_id, ref, event, context) for lock_id in lock_ids]
    return max(statuses, key=lambda status: status.value, default=LockStatus.HELD)


def _apply_to_lock(lock_id: str, ref: str, event: LockEvent, context: StageContext) -> LockStatus:
    key = f"lock/{lock_id}"
    lock = context.state.load_value(key, LockEntry)
    match lock, event:
        case None, LockEvent.REQUESTED:
            context.state.insert_value(key, LockEntry([ref]))
        case LockEntry(queue=[holder, *_]), LockEvent.REQUESTED if holder == ref:
            pass
        case LockEntry(is_unknown=True), LockEvent.REQUESTED:
            return LockStatus.REFUSED
        case LockEntry(queue=queue), LockEvent.REQUESTED:
            if ref not in queue:
                if len(queue) >= MAX_QUEUE_LENGTH:
                    return LockStatus.REFUSED
                context.state.put_value(key, LockEntry([*queue, ref]))
            return LockStatus.QUEUED
        case LockEntry(queue=[holder, *waiters]), LockEvent.UNKNOWN if holder == ref:
            context.state.put_value(key, LockEntry([holder, *waiters], is_unknown=True))
            wake_calls(waiters, context)
        case LockEntry(queue=[holder, *waiters]), LockEvent.ENDED | LockEvent.ABANDONED if holder == ref:
            context.state.delete_value(key)
            if waiters:
                context.state.put_value(key, LockEntry(waiters))
                wake_calls(waiters[:1], context)
            if event is LockEvent.ENDED:
                get_release_history(context.state).record_release(lock_id)
        case LockEntry(queue=queue) as entry, LockEvent.ENDED | LockEvent.ABANDONED if ref in queue:
            remaining = [queued_ref for queued_ref in queue if queued_ref != ref]
            context.state.put_value(key, LockEntry(remaining, entry.is_unknown))
        case _:
            pass  # The call never joined this queue.
    return LockStatus.HELD


def wake_calls(refs: Iterable[str], context: StageContext) -> None:
    """Have each waiting call decided again."""
    for ref in refs:
        context.send_message("resource", context.processor_context.partition, Wakeup(ref))
