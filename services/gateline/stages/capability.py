"""Gate 3. Checks that the tool exists, the grant has its exact capability, and ceiling and mode allow it."""

from collections.abc import Container, Iterable
from typing import Any

import orjson

from gateline.core.call_envelope import CallEnvelope, Outcome, ToolListEnvelope
from gateline.core.catalog import SIDE_EFFECT_RANK, SideEffect, ToolSpec
from gateline.core.codes import Code
from gateline.core.limits import MAX_TOOL_LIST_BYTES, MODES
from gateline.core.messages import ExecutionResult
from gateline.stages.common.decisions import PASS, Answer, GateContext, GateDecision, Refuse


def check_call(envelope: CallEnvelope, context: GateContext) -> GateDecision:
    grant = envelope.claims
    if isinstance(envelope, ToolListEnvelope):
        capabilities = set(grant["capabilities"])
        offers = _build_offers(
            tool
            for _, tool in sorted(context.control.tools.items())
            if not _find_refusal_code(tool, capabilities, grant["ceiling"])
        )
        for offer in offers:
            if context.control.is_tool_disabled(offer["name"], envelope.tenant):
                offer["annotations"] = offer["annotations"] | {"disabled": True}
        output = orjson.dumps(offers).decode()
        if len(orjson.dumps(output)) > (max_bytes := context.control.scale_size_limit(MAX_TOOL_LIST_BYTES)):
            limit = max_bytes >> 20
            return Refuse(Code.TOO_LARGE, f"the grant's {len(offers)} tools are over {limit} MiB: narrow it")
        return Answer(ExecutionResult(Outcome.DONE, output=output))
    tool = context.control.tools.get(envelope.tool)
    if tool is None:
        return Refuse(Code.UNKNOWN_TOOL)
    envelope.side_effect, envelope.tool_digest = SideEffect[tool.side_effect], tool.digest
    if code := _find_refusal_code(tool, grant["capabilities"], grant["ceiling"]):
        return Refuse(code)
    if context.control.is_tool_disabled(tool.name, envelope.tenant):
        return Refuse(Code.TOOL_DISABLED)
    if not tool.supports_mode(envelope.mode):
        modes = " or ".join(filter(tool.supports_mode, MODES))
        return Refuse(Code.MODE_FORBIDDEN, f"the tool's modes allow only {modes}")
    if (
        tool.imported
        and "signed_in" not in grant
        and tool.toolset in context.control.deployment.get("oauth", ())
    ):
        detail = "this tool calls its upstream as a signed-in person, and no sign-in created this grant"
        return Refuse(Code.UPSTREAM_AUTHORIZATION_REQUIRED, detail)
    return PASS


def _build_offers(tools: Iterable[ToolSpec]) -> list[dict[str, Any]]:
    """Adds what was pinned of an imported tool. Only a toolset's first offer has its instructions."""
    offers, seen_toolsets = [], set()
    for tool in tools:
        offers.append(offer := tool.to_offer())
        if imported := tool.imported:
            instructions = tool.toolset not in seen_toolsets and imported["instructions"]
            pinned = {"title": imported["title"], "hints": imported["hints"], "instructions": instructions}
            offer["annotations"] = tool.annotations | {key: value for key, value in pinned.items() if value}
            seen_toolsets.add(tool.toolset)
    return offers


def _find_refusal_code(tool: ToolSpec, capabilities: Container[str], ceiling: str) -> Code | None:
    if tool.capability not in capabilities:
        return Code.CAPABILITY_MISSING
    if SIDE_EFFECT_RANK[tool.side_effect] > SIDE_EFFECT_RANK[ceiling]:
        return Code.CEILING_EXCEEDED
    return None
