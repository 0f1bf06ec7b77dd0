"""Gate 6. Runs each idempotency key once, and returns its result only to the caller that owns the key."""

from gateline.stages.idempotency.gate import check_call, handle_event

__all__ = ["check_call", "handle_event"]
