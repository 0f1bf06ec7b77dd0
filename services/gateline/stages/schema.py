"""Gate 4. Validates the arguments against the tool's schema, and computes the key, cost and locks."""

from typing import Any

import orjson

from gateline.core import payloads, resources
from gateline.core.call_digests import assign_digests, is_joinable_read
from gateline.core.call_envelope import CallEnvelope
from gateline.core.catalog import ToolSpec
from gateline.core.codes import Code, Refusal
from gateline.core.control import is_policy_checked
from gateline.core.validation import format_problem
from gateline.stages.common.decisions import PASS, GateContext, GateDecision, Refuse, get_unchanged_tool


def check_call(envelope: CallEnvelope, context: GateContext) -> GateDecision:
    tool, request = get_unchanged_tool(envelope, context.control), envelope.parse_request()
    if validation_error := tool.resolver.validator.find_problem(request["arguments"]):
        return Refuse(Code.ARGUMENTS_INVALID, validation_error)
    arguments = tool.resolver.resolve_arguments(request["arguments"]).values
    if isinstance(tool.key, list) and arguments is not request["arguments"]:
        _check_key_defaults(tool, request["arguments"])
    if is_policy_checked(context.control.get_policy(envelope.tenant), tool) or is_joinable_read(
        envelope, tool
    ):
        secret = bytes.fromhex(context.control.secrets[envelope.tenant]["key"])
        assign_digests(envelope, tool, request, arguments=arguments, secret=secret)
        envelope.has_loader = tool.has_loader
        if tool.has_field_cost:
            envelope.resource_costs = resources.reduce_resource_costs(
                tool.cost, arguments, request["context"]
            )
        if tool.has_field_lock:
            envelope.lock_secret = resources.derive_lock_secret(secret)
        elif tool.lock:
            lock_secret = resources.derive_lock_secret(secret)
            envelope.locks = resources.compute_lock_ids(tool, envelope.mode, lock_secret, arguments)
    envelope.cost = resources.compute_costs(tool.cost, arguments, request["context"])
    envelope.digest = payloads.compute_digest((envelope.request or "").encode())
    return PASS


def _check_key_defaults(tool: ToolSpec, sent_arguments: dict[str, Any]) -> None:
    """Refuse a key argument that omits nested defaults.

    The key is a digest of the values as sent, so one object with and without its defaults would get two keys.
    """
    names = [name for name in tool.key or () if isinstance(sent_arguments.get(name), dict | list)]
    filled_arguments = tool.resolver.fill_defaults(sent_arguments) if names else sent_arguments
    for name in names:
        if filled_arguments[name] != sent_arguments[name]:
            message = (
                f"it identifies the action, so write it as {orjson.dumps(filled_arguments[name]).decode()}"
            )
            raise Refusal(Code.ARGUMENTS_INVALID, format_problem([name], message))
