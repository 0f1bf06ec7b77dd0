"""Whether a model's reply is complete, from its provider's `finish_reason` or `stop_reason`."""

from typing import Literal

_END_OF_TURN = ("stop", "end_turn", "eos", "eos_token", "complete", "completed")
_TOOL_USE = ("tool_calls", "tool_call", "tool_use", "function_call")
_LENGTH_LIMIT = ("length", "max_tokens", "model_length", "model_context_window_exceeded")


def classify_reply(finish_reason: object, *, has_calls: bool) -> Literal["complete", "truncated", "failed"]:
    """Uses an allowlist, because servers add failure reasons of their own."""
    reason = str(finish_reason).lower()
    if reason in _END_OF_TURN or (reason in _TOOL_USE and has_calls):
        return "complete"
    if reason == "stop_sequence":
        # A stop sequence can match in the middle of a tool call's arguments.
        return "truncated" if has_calls else "complete"
    return "truncated" if reason in _LENGTH_LIMIT else "failed"
