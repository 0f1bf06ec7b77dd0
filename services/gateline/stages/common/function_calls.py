"""How a trusted stage has an executor run a tool's auxiliary function, and validates the answer."""

import zlib

import msgspec
import orjson

from gateline.core.call_envelope import CallEnvelope
from gateline.core.catalog import SideEffect
from gateline.core.limits import MAX_DETAIL_LENGTH, MAX_OUTPUT_BYTES
from gateline.core.messages import FunctionCall, FunctionResult
from gateline.stages.common.context import StageContext
from gateline.stages.common.token_permits import send_token_permit
from gateline.stream.topology import load_topology

_MAX_SHALLOW_OUTPUT_BYTES = 500
"""An output of this size has too few brackets to be nested too deep."""


def request_function(
    envelope: CallEnvelope,
    function: str,
    context: StageContext,
    *,
    toolset: str,
    sequence: int,
    deadline: int,
    max_output_bytes: int = MAX_OUTPUT_BYTES,
) -> None:
    """Ask the executor of `toolset` to start `function` for the call before `deadline`.

    The stage needs `executor` and `oauth` in `sends_to`. The result arrives on its `toolset_input`, or
    never, so it needs a timeout of its own. It must accept only an answer that it awaits from that toolset.
    """
    call = FunctionCall(
        **msgspec.structs.asdict(envelope.to_tool_call()),
        function=function,
        sequence=sequence,
        reply_topic=(context.spec.toolset_input or "").format(toolset=toolset),
        max_output_bytes=max_output_bytes,
    )
    call.deadline, call.side_effect = deadline, SideEffect.READ
    send_token_permit(call, toolset, context)
    context.processor_context.send_message(
        load_topology().stages["executor"].input.format(toolset=toolset),
        zlib.crc32(envelope.ref.encode()) % context.control.deployment["partitions"],
        call,
    )


def validate_function_result(result: FunctionResult, max_output_bytes: int = MAX_OUTPUT_BYTES) -> None:
    """Raise `ValueError` unless an unmodified executor could have sent `result`."""
    if bool(result.output) == bool(result.code):
        raise ValueError("exactly one of `output` and `code` must be set")
    if len(result.output) > max_output_bytes:
        raise ValueError(f"`output` is {len(result.output):,} bytes; the limit is {max_output_bytes:,}")
    if len(result.detail or "") > 2 * MAX_DETAIL_LENGTH:
        raise ValueError(f"`detail` is over {2 * MAX_DETAIL_LENGTH:,} characters")
    validate_output(result.output)


def validate_output(output: msgspec.Raw) -> None:
    """Raise `ValueError` unless clients and auditors can parse `output` inside a result or a payload."""
    value = orjson.loads(memoryview(output) or b"0")
    if len(output) > _MAX_SHALLOW_OUTPUT_BYTES:
        try:
            orjson.dumps(value)  # An executor's encoder, whose depth limit is far below the parser's.
        except TypeError:
            raise ValueError("`output` is nested too deep") from None
